-- All that is done to the queues. ARGV is an operation's name, then its arguments.
-- The keys are described in docs/formats.md. Times are milliseconds on the server's clock.
-- Redis does not undo a script that fails, so an id enters its new place before it leaves the old one.

local FORMAT, QUEUES, LAST_ID = 'servicebus:format', 'servicebus:queues', 'servicebus:last-id'
local READ_BYTES = 16 * 1024 * 1024
local DUE_PER_TURN = 1000

local call = redis.call
local clock = call('TIME')
local microseconds = clock[1] * 1000000 + clock[2]
local now = math.floor(microseconds / 1000)

local position = 0
local function argument()
  position = position + 1
  return ARGV[position]
end

local function number()
  return tonumber(argument())
end

-- A count, then that many arguments.
local function list()
  local items = {}
  for i = 1, number() do items[i] = argument() end
  return items
end

local function key(kind, name)
  return 'servicebus:' .. kind .. ':' .. name
end

local function exists(queue)
  local expiry = call('ZSCORE', QUEUES, queue)
  return expiry and (expiry == 'inf' or tonumber(expiry) > now)
end

-- Only a hint: consumers also look every second.
local function ring(queue)
  redis.pcall('PUBLISH', key('bell', queue), '')
end

local function erase(queue, id)
  call('HDEL', key('messages', queue), id)
  call('SREM', key('redelivered', queue), id)
end

local function end_lease(queue, holder)
  call('DEL', key('held', holder), key('turn', holder))
  call('ZREM', key('leases', queue), holder)
  call('SREM', key('overdue', queue), holder)
end

local function take_back(queue, holder)
  for _, id in ipairs(call('SMEMBERS', key('held', holder))) do
    call('ZADD', key('ready', queue), id, id)
    call('SADD', key('redelivered', queue), id)
  end
  end_lease(queue, holder)
  ring(queue)
end

-- A server that was down or stalled silences every consumer, so a lapsed lease first gets a last chance.
local function take_back_lapsed(queue, last_chance)
  for _, holder in ipairs(call('ZRANGE', key('leases', queue), '-inf', now, 'BYSCORE')) do
    if call('SADD', key('overdue', queue), holder) == 1 then
      call('ZADD', key('leases', queue), now + last_chance, holder)
    else
      take_back(queue, holder)
    end
  end
end

local function release_due(queue, limit)
  for _, id in ipairs(call('ZRANGE', key('delayed', queue), '-inf', now, 'BYSCORE', 'LIMIT', 0, limit)) do
    call('ZADD', key('ready', queue), id, id)
    call('ZREM', key('delayed', queue), id)
  end
end

local function earliest(times)
  return tonumber(call('ZRANGE', times, 0, 0, 'WITHSCORES')[2]) or math.huge
end

-- Waiting messages with ids in a range, oldest first, each as {id, redelivered, message}.
local function read(queue, from, to, limit)
  local found, bytes = {}, 0
  for i, id in ipairs(call('ZRANGE', key('ready', queue), from, to, 'BYSCORE', 'LIMIT', 0, limit)) do
    local message = call('HGET', key('messages', queue), id) or ''
    found[i] = {id, call('SISMEMBER', key('redelivered', queue), id), message}
    bytes = bytes + #message
    if bytes >= READ_BYTES then break end
  end
  return found
end

local function remove(queue)
  for _, type_name in ipairs(call('SMEMBERS', key('subscriptions', queue))) do
    call('SREM', key('subscribers', type_name), queue)
  end
  for _, holder in ipairs(call('ZRANGE', key('leases', queue), 0, -1)) do end_lease(queue, holder) end
  for _, kind in ipairs({'subscriptions', 'messages', 'ready', 'delayed', 'redelivered'}) do
    call('UNLINK', key(kind, queue))
  end
  call('ZREM', QUEUES, queue)
end

local function wrong_type(name, wanted)
  local found = redis.pcall('TYPE', name).ok
  return found and found ~= wanted and found ~= 'none' and name
end

-- The queues that get a message, or why none does, as `post` gives it.
local function destinations(kind, name, place)
  local queues = {name}
  if kind == 'type' then
    local subscribers = key('subscribers', name)
    if wrong_type(subscribers, 'set') then return subscribers end
    queues = call('SMEMBERS', subscribers)
  elseif not exists(name) then
    return ''
  end
  for _, queue in ipairs(queues) do
    local wrong = wrong_type(key('messages', queue), 'hash') or wrong_type(key(place, queue), 'zset')
    if wrong then return wrong end
  end
  return queues
end

local operations = {}

function operations.format()
  return call('GET', FORMAT)
end

-- A life of 0 is for ever.
function operations.declare()
  local format, queue, life, type_names = argument(), argument(), number(), list()
  call('SET', FORMAT, format, 'NX')
  for _, lapsed in ipairs(call('ZRANGE', QUEUES, '-inf', now, 'BYSCORE')) do remove(lapsed) end
  call('ZADD', QUEUES, 'GT', life == 0 and 'inf' or now + life, queue)
  for _, type_name in ipairs(type_names) do
    call('SADD', key('subscriptions', queue), type_name)
    call('SADD', key('subscribers', type_name), queue)
  end
end

-- Gives 1 if the queue was subscribed, 0 if not, and nothing if it is missing.
function operations.unsubscribe()
  local queue, type_name = argument(), argument()
  if not exists(queue) then return false end
  local removed = call('SREM', key('subscribers', type_name), queue)
  call('SREM', key('subscriptions', queue), type_name)
  return removed
end

function operations.remove()
  remove(argument())
end

-- Gives each refused message's position, from 0, with the key that is of the wrong type, or '' for no queue.
function operations.post()
  -- From the clock, so that even a server that has lost its data never gives an id twice.
  local last_id = math.max(tonumber(call('GET', LAST_ID)) or 0, microseconds)
  local count, refused, routes, to_ring = number(), {}, {}, {}
  call('SET', LAST_ID, string.format('%.0f', last_id + count))
  for i = 1, count do
    local kind, name, delay, message = argument(), argument(), number(), argument()
    local place, id = delay == 0 and 'ready' or 'delayed', string.format('%.0f', last_id + i)
    local route = place .. kind .. name
    routes[route] = routes[route] or destinations(kind, name, place)
    if type(routes[route]) == 'string' then
      refused[#refused + 1] = {i - 1, routes[route]}
    else
      for _, queue in ipairs(routes[route]) do
        call('HSET', key('messages', queue), id, message)
        call('ZADD', key(place, queue), delay == 0 and id or now + delay, id)
        to_ring[queue] = true
      end
    end
  end
  for queue in pairs(to_ring) do ring(queue) end
  return refused
end

-- All that a consumer has to say and ask. One that holds nothing has no lease, so idling writes nothing.
function operations.turn()
  local queue, holder, last_turn, this_turn = argument(), argument(), argument(), argument()
  local lease, last_chance, life, room, leaving = number(), number(), number(), number(), number()
  local acks, unseen = list(), list()
  local held, ready = key('held', holder), key('ready', queue)

  local function renew()
    call('ZADD', key('leases', queue), now + lease, holder)
    call('SREM', key('overdue', queue), holder)
    call('SET', key('turn', holder), this_turn)
  end

  local expiry = call('ZSCORE', QUEUES, queue)
  if not expiry then return {'missing'} end
  if expiry ~= 'inf' and tonumber(expiry) < now + life * 0.75 then call('ZADD', QUEUES, now + life, queue) end

  -- An answer was lost, or the lease was. Nothing is done until the consumer knows what it holds.
  if (call('GET', key('turn', holder)) or '') ~= last_turn then
    local ids = call('SMEMBERS', held)
    if #ids > 0 then renew() else end_lease(queue, holder) end
    return {'out of step', ids}
  end

  if last_turn ~= '' then renew() end
  for _, id in ipairs(acks) do
    if call('SREM', held, id) == 1 then erase(queue, id) end
  end
  for _, id in ipairs(unseen) do
    call('ZADD', ready, id, id)
    call('SREM', held, id)
  end
  if leaving == 1 then
    take_back(queue, holder)
  elseif #unseen > 0 then
    ring(queue)
  end

  take_back_lapsed(queue, last_chance)
  release_due(queue, DUE_PER_TURN)
  local claimed, waiting = {}, call('ZCARD', ready)
  if room > 0 and waiting > 0 then
    -- A share at a time, so that the first consumer to wake does not take a whole burst.
    local consumers = math.max(1, redis.pcall('PUBSUB', 'NUMSUB', key('bell', queue))[2] or 1)
    claimed = read(queue, '-inf', 'inf', math.min(room, math.ceil(waiting / consumers)))
    if last_turn == '' then renew() end
    for _, message in ipairs(claimed) do call('SADD', held, message[1]) end
    call('ZREMRANGEBYRANK', ready, 0, #claimed - 1)
  end
  if call('EXISTS', held) == 0 then end_lease(queue, holder) end

  local more_at = waiting > #claimed and now
    or math.min(earliest(key('delayed', queue)), earliest(key('leases', queue)), now + lease)
  return {'done', claimed, math.max(0, more_at - now)}
end

-- How many messages are waiting, and the id of the last.
function operations.survey()
  local queue, last_chance = argument(), number()
  if not exists(queue) then return nil end
  take_back_lapsed(queue, last_chance)
  release_due(queue, -1)
  return {call('ZCARD', key('ready', queue)), call('ZRANGE', key('ready', queue), -1, -1)[1] or '0'}
end

function operations.browse()
  local queue, after, last, limit = argument(), argument(), argument(), number()
  return read(queue, '(' .. after, last, limit)
end

function operations.discard()
  local queue = argument()
  for _, id in ipairs(list()) do
    if call('ZREM', key('ready', queue), id) == 1 then erase(queue, id) end
  end
end

-- The turn to take messages out by browsing. Gives 1 if it is the holder's.
function operations.claim_turn()
  local taker, holder, life, new = key('taker', argument()), argument(), number(), number()
  local owner = call('GET', taker)
  if owner ~= holder and (owner or new == 0) then return 0 end
  if life == 0 then call('DEL', taker) else call('SET', taker, holder, 'PX', life) end
  return 1
end

return operations[argument()]()
