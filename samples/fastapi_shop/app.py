"""The web process: `uvicorn samples.fastapi_shop.app:app`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field
from sqlalchemy import make_url, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from samples.fastapi_shop.orders import DATABASE_URL, OrderPlaced, bus, order
from samples.fastapi_shop.tables import Base, Invoice, Order

DRIVERS = {"sqlite": "sqlite+aiosqlite", "postgresql": "postgresql+psycopg", "postgres": "postgresql+psycopg"}

url = make_url(DATABASE_URL)
engine = create_async_engine(url.set(drivername=DRIVERS[url.drivername]))
sessions = async_sessionmaker(engine)


class NewOrder(BaseModel):
    order_id: str = Field(pattern=r"^[\w-]{1,40}$")
    cents: int = Field(gt=0, lt=2**31)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with bus:  # For `bus.find`. A send in a transaction does without it.
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=201)
async def place_order(new: NewOrder) -> NewOrder:
    try:
        async with sessions.begin() as session:
            session.add(Order(id=new.order_id, cents=new.cents))
            await bus.send(OrderPlaced(new.order_id, new.cents), transaction=session)
    except IntegrityError:
        # The message was rolled back with the row.
        raise HTTPException(409, "There is an order with this id.") from None
    return new


@app.get("/orders/{order_id}")
async def show_order(order_id: str) -> dict[str, int | str | None]:
    async with sessions() as session:
        if (row := await session.get(Order, order_id)) is None:
            raise HTTPException(404, "There is no order with this id.")
        invoice = await session.scalar(select(Invoice.number).where(Invoice.order_id == order_id))
    saga = await bus.find(order, order_id, include_completed=True)
    return {"cents": row.cents, "status": saga.status if saga else "received", "invoice": invoice}
