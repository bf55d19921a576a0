"""Stores stream events, so that a session-based client can resume a stream."""

from mcp.server.streamable_http import EventMessage, EventStore


class MemoryEventStore(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        if not last_event_id.isdecimal() or not 0 < int(last_event_id) <= len(self.events):
            return None
        last = int(last_event_id)
        resumed, _ = self.events[last - 1]
        for number, (stream_id, message) in enumerate(self.events[last:], last + 1):
            if stream_id == resumed and message is not None:
                await send_callback(EventMessage(message, str(number)))
        return resumed
