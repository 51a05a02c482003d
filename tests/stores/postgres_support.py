"""Another program's view of the store's database."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from tests.waiting import eventually


def sql(url, statement, *parameters):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters or None)
        return None if cursor.description is None else cursor.fetchall()


def on_every_write(url, table, body):
    sql(url, f"CREATE FUNCTION on_{table}() RETURNS trigger AS $$ BEGIN {body}; END $$ LANGUAGE plpgsql")
    sql(
        url,
        f"CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT OR UPDATE OR DELETE ON {table} "
        f"INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION on_{table}()",
    )


async def sessions_gone(url):
    """Which is when their counts are sure to be in the statistics."""
    others = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    await eventually(lambda: not sql(url, others))


def new_role(url):
    """Its name, and the URL that logs in as it."""
    role = f"{urlsplit(url).path[1:]}_role"
    sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'secret'")
    return role, re.sub(r"//[^@]*@", f"//{role}:secret@", url)


def grant_as_documented(url, page, role, placeholder, block=0):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    grants = re.findall(r"```sql\n(GRANT.*?)```", text, re.DOTALL)[block]
    sql(url, grants.replace(f"TO {placeholder};", f"TO {role};"))
