"""Profiler traces of a made-up job, whose every time is known.

Two linear layers at batch 16 run kernels for 3 ms forward, 6 ms backward and 1 ms in the optimizer.
"""

import itertools

MAIN, AUTOGRAD, LAUNCH_US = 1, 2, 10
GPU = {"id": 0, "name": "NVIDIA A100-SXM4-80GB", "totalGlobalMem": 85_000_000_000, "numSms": 108}
LAYERS = [((16, 64), (128, 64), 1000), ((16, 128), (10, 128), 2000)]  # input, weight, forward microseconds


class Recording:
    """The host runs ahead, and the GPU takes what it launches in order."""

    def __init__(self, shapes=True, modules=False):
        self.shapes, self.modules = shapes, modules
        self.events, self.ids = [], itertools.count(1)
        self.host_us = self.gpu_us = 0

    def document(self, world_size=1):
        distributed = {"rank": 0, "world_size": world_size}
        return {"deviceProperties": [GPU], "distributedInfo": distributed, "traceEvents": self.events}

    def step(self, load_us=0, loader="SingleProcess", passes=1, update=True, collective=None):
        began_us = self.host_us
        if load_us:
            self.host_us = max(self.host_us, self.gpu_us)  # as after reading the loss
            self.host_us += load_us
            self.span(f"enumerate(DataLoader)#_{loader}DataLoaderIter.__next__", self.host_us - load_us)
        for _ in range(passes):
            self.one_pass(collective)
        if update:
            start_us = self.host_us
            self.operator("aten::_foreach_add_", 1000)
            self.span("Optimizer.step#AdamW.step", start_us)
        self.span(f"ProfilerStep#{next(self.ids)}", began_us)
        return self

    def one_pass(self, collective):
        numbers = [next(self.ids) for _ in LAYERS]
        for index, (number, (given, _, forward_us)) in enumerate(zip(numbers, LAYERS, strict=True)):
            start_us = self.host_us
            self.operator("aten::linear", forward_us, given, number)
            if self.modules:
                self.span(f"nn.Module: Linear_{index}", start_us - 1, "python_function")
        for number, (given, weight, forward_us) in reversed(list(zip(numbers, LAYERS, strict=True))):
            self.operator("MmBackward0", 2 * forward_us, (given[0], weight[0]), number, AUTOGRAD)
            if collective and number == numbers[0]:
                self.collective(collective)
            self.operator("torch::autograd::AccumulateGrad", 0, weight, thread=AUTOGRAD)

    def collective(self, name):
        """It runs for 3 ms, the first 2 of them beside the last layer's backward kernel."""
        self.gpu_us -= 2000
        self.operator("record_param_comms", 3000, thread=AUTOGRAD, kernel="ncclDevKernel_Generic")
        self.events[-1]["args"] |= {"Collective name": name, "In msg nelems": 9472, "dtype": "Float"}

    def operator(self, name, kernel_us, shape=None, number=None, thread=MAIN, kernel="ampere_sgemm"):
        start_us = self.host_us = self.host_us + 2
        self.host_us += LAUNCH_US
        if kernel_us:
            link = {"correlation": next(self.ids)}
            self.span("cudaLaunchKernel", start_us + 1, "cuda_runtime", thread, link)
            self.gpu_us = max(self.gpu_us, self.host_us)
            event = {"ph": "X", "cat": "kernel", "name": kernel, "pid": 0, "tid": 7, "args": link}
            self.events.append(event | {"ts": self.gpu_us, "dur": kernel_us})
            self.gpu_us += kernel_us
        args = {"Input Dims": [list(shape)], "Input type": ["float"]} if shape and self.shapes else {}
        self.span(name, start_us, "cpu_op", thread, args | ({"Sequence number": number} if number else {}))

    def span(self, name, start_us, category="user_annotation", thread=MAIN, args=None):
        """From `start_us` until now."""
        event = {"ph": "X", "cat": category, "name": name, "pid": 9, "tid": thread, "args": args or {}}
        self.events.append(event | {"ts": start_us, "dur": self.host_us - start_us})


def recorded(steps=4, world_size=1, shapes=True, modules=False, **step):
    recording = Recording(shapes, modules)
    for _ in range(steps):
        recording.step(**step)
    return recording.document(world_size)
