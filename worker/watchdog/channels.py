"""Condenses a rank's sends and receives into what its peers' can be compared with."""

from dataclasses import dataclass, field
from pathlib import Path

from stagewatch.protocol.ranks import ChannelEnd, Payload

from ..probe.layout import DONE, QUEUED, Record
from .frames import site_frames, user_frame
from .probed import Probed

MAX_CHANNELS = 64
MAX_LISTED = 8
MAX_KINDS = 4096


@dataclass
class _Channel:
    end: ChannelEnd
    issued: int = 0
    kinds: set[tuple[int, int]] = field(default_factory=set)
    unfinished: dict[int, int] = field(default_factory=dict)
    """Sequence numbers, by the numbers of their records."""


class Channels:
    def __init__(self, probed: Probed) -> None:
        self._probed = probed
        self._channels: dict[tuple[int, int, int, int], _Channel] = {}

    def add(self, record: Record) -> None:
        key = (record.group, record.op, record.peer, record.tag)
        channel = self._channels.pop(key, None) or _Channel(self._new_end(record))
        # A channel with a call that was missed is dropped: it would seem to disagree.
        if record.peer < 0 or record.seq != channel.issued + 1 or len(channel.kinds) > MAX_KINDS:
            return
        self._channels[key] = channel
        if len(self._channels) > MAX_CHANNELS:
            del self._channels[next(iter(self._channels))]
        channel.issued = record.seq
        if record.state not in (DONE, QUEUED):
            channel.unfinished[record.number] = record.seq
        if (record.numel_in, record.dtype) not in channel.kinds:
            channel.kinds.add((record.numel_in, record.dtype))
            self._list(channel.end, record)

    def ends(self) -> list[ChannelEnd]:
        for channel in self._channels.values():
            for number in list(channel.unfinished):
                record = self._probed.record(number)
                if record is None or record.state in (DONE, QUEUED):
                    del channel.unfinished[number]
            channel.end.completed = min(channel.unfinished.values(), default=channel.issued + 1) - 1
        return [channel.end for channel in self._channels.values()]

    def _new_end(self, record: Record) -> ChannelEnd:
        ends = (self._probed.rank, record.peer)
        sender, receiver = ends if self._probed.name(record.op) == "send" else ends[::-1]
        group = self._probed.note(record.group)["name"]
        return ChannelEnd(group=group, sender=sender, receiver=receiver, tag=record.tag)

    def _list(self, end: ChannelEnd, record: Record) -> None:
        frame = user_frame(site_frames(self._probed, record.site))
        payload = Payload(
            seq=record.seq,
            numel=record.numel_in,
            dtype=self._probed.name(record.dtype) or "",
            location=frame and f"{Path(frame.file).name}:{frame.line}",
        )
        end.payloads = [*end.payloads, payload]
        if len(end.payloads) > MAX_LISTED:
            end.listed_from = end.payloads.pop(0).seq + 1
