"""The time of each part of a step on one device: compute, the host's floor, and collectives."""

import math
from typing import NamedTuple

from meshloom.planner.cost import sizes
from meshloom.planner.cost.activations import Activations
from meshloom.planner.cost.cluster import Cluster
from meshloom.planner.cost.job import Job, Layout, Recompute
from meshloom.planner.cost.model_shape import BlockShape, LinearShape
from meshloom.planner.cost.network import Network, RankGroup
from meshloom.planner.cost.rates import Rates, larger

HOST_LINK = 25e9
"""Bytes per second to and from host memory, for offloading: PCIe 4.0 x16."""
_HOST_MEMORY = 20e9
_TURN_BYTES = 16
"""In each turn of a ring, a number's sum in fp32 is read and written about twice."""
_UNFUSED_SCORE_BYTES = 13
"""Without flash attention each score is written and read by softmax and by dropout."""


class ModuleTime(NamedTuple):
    """Seconds for one micro-batch in one part of the model."""

    forward: float = 0.0
    backward: float = 0.0
    weight: float = 0.0
    """The rest are shares of the two above, for the simulator and for explaining."""
    recompute: float = 0.0
    tp: float = 0.0
    cp: float = 0.0
    ep: float = 0.0
    dp: float = 0.0
    host: float = 0.0


class _SublayerTime(NamedTuple):
    """Attention or the MLP, without collectives."""

    forward: float
    backward: float
    weight: float


class ModuleTimer:
    """Computes the `ModuleTime` of each module, for micro-batches of `tokens` under a layout."""

    def __init__(
        self, job: Job, layout: Layout, cluster: Cluster, rates: Rates, tokens: float
    ) -> None:
        self.job, self.layout, self.cluster, self.rates = job, layout, cluster, rates
        self.network = Network(cluster, rates)
        self.tokens = tokens / layout.cp
        self.nodes = math.ceil(layout.devices / cluster.devices_per_node)
        pace = 1 / (1 + rates.straggling * math.log2(max(1, self.nodes / layout.pp)))
        self.peak = pace * cluster.peak_flops(cluster.rate_of(job.precision))
        fp8 = job.precision == "fp8"
        self.block_peak = pace * cluster.peak_flops("fp8") * rates.fp8 if fp8 else self.peak
        self.bandwidth = cluster.memory_gb_per_s * 1e9
        self.eager = job.framework == "meshloom"
        self.sequence_shards = layout.tp if layout.sequence_parallel else 1

    def block(self, block: BlockShape) -> dict[Recompute, ModuleTime]:
        job, layout, rates = self.job, self.layout, self.rates
        length = job.image_patches if block.kind == "vision" else job.seq_len
        tokens = self.tokens * length / job.seq_len
        core = self._core(block, tokens, length // 2 if job.pairs else length)
        attention = self._mixing(block, tokens)
        inner = (2 + block.gated) * block.inner_width(layout.tp)
        mlp = self._sublayer(block, block.mlp, tokens, inner)
        tp, cp, ep = self._collectives(block, tokens)
        ring = self._ring(block, tokens, core)
        forward = core.forward + attention.forward + mlp.forward + tp + cp + ep + ring.forward
        backward = core.backward + attention.backward + mlp.backward + tp + cp + ep + ring.backward
        cp += (ring.forward + ring.backward) / 2
        ways = (layout.tp > 1) + (layout.cp > 1) + (layout.ep > 1 and block.kind == "moe")
        stall = rates.stall_us * (layout.tp - 1) * (layout.pp > 1 and self.nodes > 1)
        host = (rates.host_us + ways * rates.host_parallel_us + stall) * 1e-6
        floored = self._floor(forward, host / 3), self._floor(backward, 2 * host / 3)
        waits = sum(floored) - forward - backward
        base = ModuleTime(
            *floored, attention.weight + mlp.weight, 0, 2 * tp, 2 * cp, 2 * ep, 0, waits
        )
        # Our trainer's selective recompute repeats the MLP; Megatron's, the attention scores.
        spared = self._not_repeated(block, tokens)
        selective = mlp.forward + ep - spared if self.eager else core.forward
        full = base.forward - spared
        selective = selective if block.recomputes_mlp else full
        again: dict[Recompute, float] = {"none": 0.0, "selective": selective, "full": full}
        traffic = self._traffic(sizes.held_by_block(job, layout, block))
        if sizes.is_frozen(job, block):
            return dict.fromkeys(
                again, self._beside(ModuleTime(base.forward, tp=tp, cp=cp), *traffic)
            )
        priced = {}
        for kind, once in again.items():
            times = base._replace(backward=base.backward + once, recompute=once)
            priced[kind] = self._beside(self._with_offload(times, block, kind), *traffic)
        return priced

    def _with_offload(self, times: ModuleTime, block: BlockShape, kind: Recompute) -> ModuleTime:
        """Each pass lasts at least as long as the copy of a block's activations beside it."""
        if not self.job.offload_activations or block.kind == "vision":
            return times
        fullest = Activations(self.job, self.layout, self.cluster).under(kind)
        copy = fullest.kept(block, kind) * self.tokens / fullest.tokens / HOST_LINK
        forward, backward = larger(times.forward, copy), larger(times.backward, copy)
        waits = forward + backward - times.forward - times.backward
        return times._replace(forward=forward, backward=backward, host=times.host + waits)

    def embedding(self) -> ModuleTime:
        model, layout = self.job.model, self.layout
        activations = self.tokens * model.hidden * self.job.width
        tp = self.network.gather(RankGroup(layout.tp, 1), activations)
        gradient = 12 * model.vocabulary * model.hidden / layout.tp * self.job.trains("embedding")
        forward, backward = self._stream(2 * activations), self._stream(activations + gradient)
        times = ModuleTime(forward + tp, backward + tp, tp=2 * tp)
        return self._beside(times, *self._traffic(sizes.held_by_embedding(self.job, layout)))

    def scoring(self) -> tuple[float, float]:
        """The head's product on the labels, and a pass of the loss over its logits."""
        model, tokens = self.job.model, self.tokens * self.job.label_share
        rows = model.head_outputs / self.layout.tp
        logits = tokens * rows * 12 / (self.bandwidth * self.rates.loss)
        return self._product(tokens, model.hidden, rows, self.peak), logits

    def head(self) -> ModuleTime:
        job, model, layout = self.job, self.job.model, self.layout
        head = LinearShape("head", model.hidden, model.head_outputs, "outputs")
        product, logits = self.scoring()
        tp = self.network.gather(RankGroup(layout.tp, 1), self.tokens * model.hidden * job.width)
        weight = (product + self._accumulate(head.parameters(layout.tp))) * job.trains("head")
        if self.eager:  # The fused loss forms its gradients while it has the logits.
            loss = (2 + sizes.has_plain_loss(job)) * product + weight + 2 * logits
            times = ModuleTime((1 + job.mixed_loss) * loss + tp, tp, tp=2 * tp)
        else:
            times = ModuleTime(
                product + logits + tp, product + weight + logits + tp, weight, tp=2 * tp
            )
        return self._beside(times, *self._traffic(sizes.held_by_head(job, layout)))

    def send(self) -> float:
        """One micro-batch's activations, or their gradient, to the next stage."""
        layout = self.layout
        if layout.pp == 1:
            return 0.0
        size = self.tokens * self.job.model.hidden * self.job.width / layout.tp
        return self.network.send(RankGroup(layout.pp, layout.devices // layout.pp), size)

    def blocked(self) -> float:
        """How long receiving and sending keep a stage from working, per operation."""
        return 2 * self.rates.send * self.send()

    def synchronise(self, held: sizes.LocalParams, last_backward: float) -> float:
        """The data-parallel traffic of a step that no pass hides."""
        layout, exposed, beside = self.layout, self.network.exposed, last_backward
        gather, scatter, replicas = self._exchanges(held)
        if self._shards_every_pass:
            once = gather * (self.eager and layout.zero_stage == 2)
            return exposed(replicas, beside) + exposed(once, beside / 2)
        # torch's pipeline reduces gradients only after a stage's last backward.
        beside = beside * (not self.eager or layout.pp == 1)
        if layout.zero_stage == 0:
            return exposed(2 * scatter + replicas, beside)
        if self.job.framework == "nanotron":  # Its ZeRO all-reduces once backward has ended.
            return 2 * scatter + replicas + gather
        return exposed(scatter + replicas, beside) + exposed(gather, self.eager * beside / 2)

    def update(self, held: sizes.LocalParams) -> float:
        """Clipping, the optimizer and the step's fixed costs."""
        layout, rates = self.layout, self.rates
        parameters = held.trained + held.trained_experts
        if layout.zero_stage:
            parameters = held.trained / layout.shards + held.trained_experts / layout.expert_shards
        moved = parameters * (24 + 8 * self.job.optimizer_states)
        speed = _HOST_MEMORY if layout.cpu_offload else self.bandwidth * rates.optimizer
        sharded = layout.zero_stage > 0 and layout.shards > 1
        waits = rates.shard_sync_ms * math.log2(self.nodes) * sharded
        return moved / speed + (rates.step_ms + waits) * 1e-3

    def _mixing(self, block: BlockShape, tokens: float) -> _SublayerTime:
        """All but the MLP and attention's scores."""
        tp, parts = self.layout.tp, [self._sublayer(block, block.others, tokens, 0)]
        if attention := block.attention:
            wide = sum(attention.widths) / attention.ranks(tp)
            parts.append(self._sublayer(block, attention.linears, tokens, wide))
        if mixer := block.mixer:
            wide = (3 * mixer.channels + mixer.scanned * 4 / self.job.width) / mixer.ranks(tp)
            rate = self.cluster.peak_flops("fp32") * self.rates.matmul
            scan = tokens * mixer.flops / mixer.ranks(tp) / rate
            parts.append(self._sublayer(block, mixer.linears, tokens, wide))
            repeats = self.eager and self.job.fuse and mixer.kind in block.fusable
            parts.append(_SublayerTime(scan, (2 + repeats) * scan, 0.0))
        return _SublayerTime(*map(sum, zip(*parts, strict=True)))

    def _sublayer(
        self, block: BlockShape, linears: tuple[LinearShape, ...], tokens: float, wide: float
    ) -> _SublayerTime:
        """Products, and the elementwise work on the hidden state and on `wide` inner numbers."""
        if not linears:
            return _SublayerTime(0.0, 0.0, 0.0)
        job, layout, peak = self.job, self.layout, self.block_peak
        products = weight = 0.0
        for linear in linears:
            inputs, outputs = linear.shape(layout.tp)
            copies = block.experts / layout.ep if linear.routed else 1
            rows = tokens * block.uses(linear) / copies
            rate = peak * self.rates.experts if linear.routed else peak
            product = copies * self._product(rows, inputs, outputs, rate)
            products += product
            if job.lora is None:
                weight += product + self._accumulate(copies * inputs * outputs)
                continue
            if sizes.is_quantised(job, block, linear):
                products += self._stream(2 * job.width * copies * inputs * outputs)
            if adapter := sizes.adapter_parameters(job, layout, block, linear):
                low_rank = copies * self._product(
                    rows, job.lora.rank, adapter / job.lora.rank, peak
                )
                products, weight = products + low_rank, weight + low_rank
        routed = 4 * block.chosen * any(x.routed for x in linears)
        numbers = (6 + routed) * block.hidden / self.sequence_shards + wide
        # Eager norms and rotary embeddings are chains of small operations.
        passes = self._stream(tokens * numbers * job.width * (2 if self.eager else 1))
        return _SublayerTime(products + passes, products + weight + 1.5 * passes, weight)

    def _not_repeated(self, block: BlockShape, tokens: float) -> float:
        """torch stops recomputing once it has the inputs of a dense block's last product."""
        if self.job.framework == "megatron" or block.experts or not block.mlp:
            return 0.0
        return self._product(tokens, *block.mlp[-1].shape(self.layout.tp), self.block_peak)

    def _core(self, block: BlockShape, tokens: float, length: int) -> _SublayerTime:
        attention, flash = block.attention, self.job.flash_attention
        if attention is None:
            return _SublayerTime(0.0, 0.0, 0.0)
        causal = flash and block.kind != "vision"
        # Kernels work in tiles, so the diagonal of a causal mask is paid in full.
        seen = min(length, length / 2 + 128) if causal else length
        scores = tokens * seen * attention.heads / attention.ranks(self.layout.tp)
        flops = 2 * (attention.key_size + attention.value_size) + self.rates.softmax
        forward = scores * flops / (self.peak * self.rates.attention)
        is_ring = self.eager and causal and sizes.context_split(self.layout, attention)[0] > 1
        if is_ring and not self.cluster.ring_kernels:  # Its scores are written out, in fp32.
            rate = self.cluster.peak_flops("fp32") * self.rates.matmul
            forward = scores * flops / rate + self._stream(2 * scores * _UNFUSED_SCORE_BYTES)
        if flash:
            return _SublayerTime(forward, 2.5 * forward, 0.0)
        traffic = self._stream(scores * _UNFUSED_SCORE_BYTES)
        return _SublayerTime(forward + traffic, 2 * forward + 1.5 * traffic, 0.0)

    def _ring(self, block: BlockShape, tokens: float, core: _SublayerTime) -> _SublayerTime:
        """What a ring's turns add: their sums and launches, and traffic that `core` cannot hide."""
        layout, attention, network = self.layout, block.attention, self.network
        if not (self.eager and attention) or block.kind == "vision":
            return _SublayerTime(0.0, 0.0, 0.0)
        ranks, _ = sizes.context_split(layout, attention)
        query, key = (tokens * x / attention.ranks(layout.tp) for x in attention.widths[:2])
        group = RankGroup(ranks, layout.tp * layout.cp // ranks)
        traffic = (ranks - 1) * network.send(group, 2 * key * self.job.width)
        sums = self._stream(_TURN_BYTES * (query + 2 * key))
        turns = (ranks - 1) * self._floor(sums, self.rates.host_parallel_us * 1e-6 / 4)
        forward = turns + network.exposed(traffic, core.forward)
        return _SublayerTime(forward, turns + network.exposed(2 * traffic, core.backward), 0.0)

    def _collectives(self, block: BlockShape, tokens: float) -> tuple[float, float, float]:
        """One pass's tensor-, context- and expert-parallel traffic."""
        layout, network, size = self.layout, self.network, tokens * self.job.width
        regions = sum(map(bool, (block.attention, block.mixer, block.mlp)))
        tp, cp = 2 * regions * network.gather(RankGroup(layout.tp, 1), size * block.hidden), 0.0
        if attention := block.attention:
            query, key, value, output = attention.widths
            repeats = sizes.context_split(layout, attention)[1] if self.eager else 1
            heads = size * (query + repeats * (key + value) + output) / attention.ranks(layout.tp)
            cp = 4 * network.all_to_all(RankGroup(layout.cp, layout.tp), heads / 4)
        if not block.experts:
            return tp, cp, 0.0
        routed = size * block.chosen * block.hidden / (1 if self.eager else layout.tp)
        return tp, cp, 2 * network.all_to_all(RankGroup(layout.ep, layout.tp), routed)

    def _product(self, rows: float, inputs: float, outputs: float, peak: float) -> float:
        operands = self.job.width * (rows * (inputs + outputs) + inputs * outputs)
        arithmetic = 2 * rows * inputs * outputs / (peak * self.rates.matmul)
        return arithmetic + operands / (self.bandwidth * self.rates.operands)

    def _accumulate(self, parameters: float) -> float:
        """Add a weight's gradient to the sum in fp32. Megatron does that inside the product."""
        return self._stream(parameters * (4 if self.job.framework == "megatron" else 10))

    def _stream(self, size: float) -> float:
        return size / (self.bandwidth * self.rates.elementwise)

    def _floor(self, device: float, host: float) -> float:
        """An accelerator works while the host launches; a CPU is its own host."""
        if self.cluster.kind == "cpu":
            return device + host
        rounded: float = (device**8 + host**8) ** 0.125  # Some of a block's kernels wait sooner.
        return rounded

    @property
    def _shards_every_pass(self) -> bool:
        """Whether each micro-batch gathers weights and scatters gradients; a pipeline does not."""
        return self.layout.zero_stage >= 2 and self.layout.pp == 1

    def _exchanges(self, held: sizes.LocalParams) -> tuple[float, float, float]:
        """Gathering the weights, scattering the gradients, and summing them over the replicas."""
        job, layout, network = self.job, self.layout, self.network
        reduced = job.width if job.framework == "llm-foundry" else 4
        gather = scatter = replicas = 0.0
        for trained, frozen, ep, pieces in (
            (held.trained, held.frozen_bytes, 1, layout.shards),
            (held.trained_experts, held.frozen_expert_bytes, layout.ep, layout.expert_shards),
        ):
            shards = RankGroup(pieces, layout.tp * ep)
            copies = RankGroup(layout.dp * layout.cp // (ep * pieces), layout.tp * ep * pieces)
            gather += network.gather(shards, trained * job.width + frozen * (layout.zero_stage > 1))
            scatter += network.gather(shards, trained * reduced)
            replicas += 2 * network.gather(copies, trained * reduced / shards.size)
            if layout.cpu_offload:
                gather += (4 * trained + frozen) / shards.size / HOST_LINK
                scatter += 4 * trained / shards.size / HOST_LINK
        return gather, scatter, replicas

    def _traffic(self, held: sizes.LocalParams) -> tuple[float, float]:
        """The data-parallel traffic beside each forward and each backward."""
        if not self._shards_every_pass:
            return 0.0, 0.0
        gather, scatter, _ = self._exchanges(held)
        if self.layout.zero_stage == 3:
            return gather, scatter + gather
        return gather * (not self.eager), scatter  # Our ZeRO 2 gathers once a step.

    def _beside(self, times: ModuleTime, forward: float, backward: float) -> ModuleTime:
        forward = self.network.exposed(forward, times.forward)
        backward = self.network.exposed(backward, times.backward)
        return times._replace(
            forward=times.forward + forward,
            backward=times.backward + backward,
            dp=forward + backward,
        )
