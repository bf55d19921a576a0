-- Returns the value of KEYS[1], or only its length if that exceeds ARGV[1] bytes.
local length = redis.call('STRLEN', KEYS[1])
if length > tonumber(ARGV[1]) then return length end
return redis.call('GET', KEYS[1])
