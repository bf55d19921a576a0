-- Compares and swaps the value of KEYS[1]. Returns 1 if the key held the expected value or already held the new one.
-- ARGV[1] is 1 if the value in ARGV[2] is expected, or 0 if the key is expected to be absent.
-- ARGV[3] is the TTL in milliseconds of the new value in ARGV[4], or 0 to delete the key.
local expected = ARGV[1] == '1' and ARGV[2]
local new = ARGV[3] ~= '0' and ARGV[4]
local current = redis.call('GET', KEYS[1])
if current ~= expected and current ~= new then return 0 end
if new then redis.call('SET', KEYS[1], new, 'PX', ARGV[3]) else redis.call('DEL', KEYS[1]) end
return 1
