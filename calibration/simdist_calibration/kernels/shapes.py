"""The shapes to time: those that training meets, from too small to fill the device to large."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shapes:
    linears: tuple[tuple[int, int, int], ...]  # tokens, inputs, outputs; each makes three products
    batched: tuple[tuple[int, int, int, int], ...]  # m, n, k, batch
    convolutions: tuple[
        tuple[int, int, int, int, int, int], ...
    ]  # batch, channels, filters, side, window, stride
    attentions: tuple[tuple[int, int, int, int, bool], ...]  # batch, heads, tokens, head width, causal
    sweep_values: tuple[int, ...]  # of the tensors that memory-bound kernels pass over
    stream_bytes: int  # of a tensor far larger than any cache
    weight: tuple[int, int]  # an optimizer updates a dozen of these, and their biases

    def halved(self) -> "Shapes":
        """For a quick run."""
        fewer = self.linears, self.batched, self.convolutions, self.attentions, self.sweep_values
        linears, batched, convolutions, attentions, sweep_values = fewer
        return Shapes(
            linears[::2],
            batched[::2],
            convolutions[::2],
            attentions[::2],
            sweep_values[::2],
            self.stream_bytes,
            self.weight,
        )


ON_A_GPU = Shapes(
    linears=(
        (256, 1024, 1024),
        (64, 4096, 4096),
        (4096, 768, 3072),
        (2048, 1280, 5008),
        (8192, 4096, 4096),
        (16384, 1024, 256),
        (4096, 4096, 14336),
    ),
    batched=((512, 512, 64, 192), (512, 64, 512, 192), (2048, 128, 2048, 32), (197, 197, 64, 384)),
    convolutions=(
        (64, 3, 64, 224, 7, 2),
        (64, 64, 256, 56, 1, 1),
        (64, 64, 64, 56, 3, 1),
        (64, 128, 128, 56, 3, 2),
        (64, 1024, 256, 14, 1, 1),
        (32, 256, 256, 56, 3, 1),
        (64, 512, 512, 7, 3, 1),
        (64, 48, 64, 35, 5, 1),
        (64, 512, 1024, 28, 1, 2),
        (8, 256, 256, 14, 3, 1),
    ),
    attentions=(
        (16, 16, 512, 64, False),
        (8, 12, 1024, 64, True),
        (2, 32, 4096, 128, True),
        (1, 8, 2048, 128, True),
        (1, 8, 8192, 128, True),
    ),
    sweep_values=(2**12, 2**16, 2**20, 2**23, 2**25),
    stream_bytes=2**28,
    weight=(2048, 2048),
)

ON_A_CPU = Shapes(
    linears=(
        (32, 128, 128),
        (16, 1536, 1536),
        (96, 768, 1280),
        (384, 192, 768),
        (1536, 320, 320),
        (192, 2560, 1280),
        (768, 640, 2560),
        (3072, 96, 384),
        (640, 384, 4000),
    ),
    batched=((96, 96, 48, 48), (96, 48, 96, 48), (384, 384, 64, 12), (384, 64, 384, 12), (24, 24, 24, 192)),
    convolutions=(
        (12, 3, 48, 48, 3, 1),
        (12, 48, 48, 48, 3, 1),
        (12, 48, 96, 24, 3, 2),
        (24, 96, 96, 12, 3, 1),
        (6, 64, 256, 40, 1, 1),
        (6, 384, 384, 6, 3, 1),
        (24, 24, 24, 24, 3, 1),
        (4, 3, 64, 160, 7, 2),
        (6, 192, 192, 20, 3, 1),
        (6, 768, 192, 10, 1, 1),
        (2, 16, 16, 8, 3, 1),
        (6, 192, 384, 20, 1, 2),
    ),
    attentions=(
        (12, 4, 96, 48, False),
        (2, 6, 384, 64, True),
        (1, 2, 1536, 64, True),
        (6, 6, 192, 32, True),
        (2, 4, 256, 128, False),
    ),
    sweep_values=(2**12, 2**15, 2**17, 2**19, 2**21),
    stream_bytes=2**25,
    weight=(512, 1024),
)
