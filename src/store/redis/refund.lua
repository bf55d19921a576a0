-- Removes one call that admit.lua counted in KEYS[1]. ARGV[1] is a time before that call, and the other arguments are
-- the windows that it was counted in. All times are microseconds.
local encoded = redis.call('GET', KEYS[1])
if not encoded then return 0 end
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local slices = cmsgpack.unpack(encoded)
for argument = 2, #ARGV do
  local window = tonumber(ARGV[argument])
  local min_expiry = tonumber(ARGV[1]) + window
  -- After min_expiry the call may have expired, and the refund would then remove another call.
  if now < min_expiry then
    -- The oldest slice that can contain the call is chosen, so that no other call expires early.
    for i = 1, #slices, 3 do
      if slices[i] == window and slices[i + 1] >= min_expiry and slices[i + 2] > 0 then
        slices[i + 2] = slices[i + 2] - 1
        break
      end
    end
  end
end
redis.call('SET', KEYS[1], cmsgpack.pack(slices), 'KEEPTTL')
return 0
