"""The `topology:` keys of every builder that has a bottleneck."""

from __future__ import annotations

import math
from typing import Annotated, Literal

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, model_validator

from fabrepro.study.fields import LowerCase, Misfit, Model, quantity
from fabrepro.study.units import Quantity, require
from fabrepro.testbed.topology import FRAME_BYTES, Bottleneck, Netem

# The largest offloaded burst, with the headers of all its segments, and a little to spare.
BURST_ON_WIRE_BYTES = 70_000
# TCP's window ends at 1 GiB, and the sockets must hold twice what the path does.
MOST_PATH_BYTES = 500_000_000

read_rtt = quantity("time", 1e-4, 5)
Rtt = Annotated[float, BeforeValidator(read_rtt)]


class Shaping(Model):
    rate: Annotated[float, BeforeValidator(quantity("rate", 1e4, 1e11))] | None = None
    rtt: Rtt | None = None
    buffer: (
        Annotated[
            Quantity,
            PlainValidator(lambda text: require(text, "size", "bdp")),
            PlainSerializer(lambda size: vars(size)),
        ]
        | None
    ) = None
    loss: Annotated[float, BeforeValidator(quantity("fraction", 0, 0.5))] = 0.0
    burst: Annotated[float, BeforeValidator(quantity("size", FRAME_BYTES, 1e8))] | None = None
    offload: Annotated[Literal["auto", "on", "off"], LowerCase] = "auto"

    @property
    def bdp(self) -> float:
        return (self.rate or 0) * (self.rtt or 0) / 8

    @property
    def buffer_bytes(self) -> int:
        return round(self.buffer.value * (self.bdp if self.buffer.kind == "bdp" else 1)) if self.buffer else 0

    @property
    def offload_is_safe(self) -> bool:
        # Queues take or drop an offloaded burst whole.
        return not self.loss and (not self.rate or self.buffer_bytes >= BURST_ON_WIRE_BYTES)

    @property
    def has_offload(self) -> bool:
        return self.offload != "off" and self.offload_is_safe

    @property
    def longest_rtt(self) -> float:
        return self.rtt or 0

    @property
    def pipe_bytes(self) -> float:
        return (self.rate or 0) * self.longest_rtt / 8 + self.buffer_bytes

    @property
    def bottleneck(self) -> Bottleneck | None:
        if not self.rate:
            return None
        # By default the token bucket covers a timer that is 250 µs late.
        burst = self.burst or max(self.rate / 8 * 250e-6, 2 * FRAME_BYTES)
        return Bottleneck(round(self.rate), self.buffer_bytes, round(burst))

    def netem(self, delay_s: float | None = None, loss: float = 0.0) -> Netem | None:
        # Room for an ACK per packet in flight, several times over; netem's default of 1,000 would drop them.
        limit = 10_000 + 4 * math.ceil(self.pipe_bytes / FRAME_BYTES)
        if not self.rate:
            limit = math.ceil(MOST_PATH_BYTES / FRAME_BYTES)
        return Netem(delay_s or 0.0, loss, limit) if delay_s or loss else None

    @model_validator(mode="after")
    def _can_carry_traffic(self) -> Shaping:
        if self.rate and not self.buffer:
            raise Misfit("rate", "the key 'buffer' is missing. Add it, as in buffer: 2bdp")
        if not self.rate and (self.buffer or self.burst):
            raise Misfit("rate", "the key 'rate' is missing. Add it, or leave out 'buffer' and 'burst' too.")
        if self.buffer and self.buffer.kind == "bdp" and not self.rtt:
            raise Misfit("buffer", "the key 'rtt' is missing, and a BDP needs it. Add it, or give bytes.")
        if self.buffer and self.buffer_bytes < FRAME_BYTES:
            raise Misfit(
                "buffer",
                f"a buffer of {self.buffer_bytes} bytes holds no packet. Give {FRAME_BYTES}B or more.",
            )
        if self.pipe_bytes > MOST_PATH_BYTES:
            raise Misfit(
                "buffer", "the BDP and the buffer come to over 500MB. Lower the rate, RTT or buffer."
            )
        if self.offload == "on" and not self.offload_is_safe:
            raise Misfit(
                "offload", "with loss or a buffer under 70KB, offload would drop whole bursts. Use 'auto'."
            )
        return self
