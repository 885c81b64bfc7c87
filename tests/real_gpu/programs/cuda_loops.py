"""Loops that use what only a GPU has. Each takes 40 steps, and writes a digest of its weights."""

import copy
import sys
import warnings

import interruptions
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 40


def network():
    return nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Dropout(0.2), nn.Linear(256, 256), nn.Linear(256, 1)).cuda()


def loader(**options):
    x = torch.randn(160, 8)
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 16, shuffle=True, pin_memory=True, **options)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def float16():
    model, batches = network(), loader(num_workers=2)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    scaler = torch.amp.GradScaler(growth_interval=5)
    for _ in range(STEPS // len(batches)):
        for x, y in batches:
            with torch.autocast("cuda", torch.float16):
                loss = nn.functional.mse_loss(model(x.cuda(non_blocking=True)), y.cuda(non_blocking=True))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    return model, scaler.get_scale()


def convolutions():
    """The data lies on the GPU. Writes through `.data` raise no tensor's version, and one changes a single number."""
    torch.backends.cudnn.deterministic = True
    images, labels = torch.randn(4096, 8, 16, 16, device="cuda"), torch.randint(4, (4096,), device="cuda")
    generator, visits = torch.Generator("cuda").manual_seed(1), torch.zeros(2**22, device="cuda")
    layers = nn.Conv2d(8, 128, 3), nn.BatchNorm2d(128), nn.ReLU(), nn.Conv2d(128, 128, 3), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(128 * 144, 4)).cuda().to(memory_format=torch.channels_last)
    average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    for step in range(STEPS):
        chosen = torch.randint(4096, (32,), device="cuda", generator=generator)
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images[chosen]), labels[chosen])
        descend(optimizer, loss)
        visits.data[7 * step + 1] += 1
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)
    return model, average, visits.sum()


def recurrent(dropout=0.0):
    """cuDNN keeps all weights in one buffer."""
    model = nn.LSTM(8, 128, 2, dropout=dropout).cuda()
    optimizer, hidden = torch.optim.Adam(model.parameters(), 1e-3), None
    for _ in range(STEPS):
        x = torch.randn(12, 4, 8, device="cuda")
        output, hidden = model(x, hidden and tuple(each.detach() for each in hidden))
        descend(optimizer, (output[..., :8] - x).square().mean())
    return (model,)


def recurrent_dropout():
    """cuDNN has a generator of its own for this."""
    return recurrent(0.5)


def compiled(mode="default"):
    model = network()
    forward, optimizer = torch.compile(model, mode=mode), torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(STEPS):
        x = torch.randn(16, 8, device="cuda")
        descend(optimizer, (forward(x) - x.sum(1, keepdim=True)).square().mean())
    return (model,)


def compiled_to_graphs():
    return compiled("reduce-overhead")


def graphed_model():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    model = torch.cuda.make_graphed_callables(model, (torch.randn(16, 8, device="cuda"),))
    for _ in range(STEPS):
        x = torch.randn(16, 8, device="cuda")
        descend(optimizer, (model(x) - x.sum(1, keepdim=True)).square().mean())
    return (model,)


def graphed_step():
    """The whole step is one CUDA graph, so no hook of PyTorch's runs for it."""
    model, x = network(), torch.randn(16, 8, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, capturable=True)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            descend(optimizer, (model(x) - x.sum(1, keepdim=True)).square().mean())
    torch.cuda.current_stream().wait_stream(stream)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    for _ in range(STEPS):
        x.normal_()
        graph.replay()
        interruptions.on_step()
    return (model,)


def prefetched():
    """Another stream is still preparing the next batch when a pass of the loop ends."""
    model, stream, ready = network(), torch.cuda.Stream(), torch.cuda.Event()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def prepare():
        with torch.cuda.stream(stream):
            batch = torch.zeros(16, 8, device="cuda")
            torch.cuda._sleep(10**8)
            batch.normal_()
            ready.record()
        return batch

    following = prepare()
    for _ in range(STEPS):
        ready.wait()
        x = following
        x.record_stream(torch.cuda.current_stream())
        following = prepare()
        descend(optimizer, (model(x) - x.sum(1, keepdim=True)).square().mean())
    return (model,)


def default_device():
    torch.set_default_device("cuda")
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(1e-3), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        x = torch.randn(16, 8)
        descend(optimizer, (model(x) - x.sum(1, keepdim=True)).square().mean())
        schedule.step()
    return (model,)


def data_parallel():
    torch.distributed.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(STEPS):
        x = torch.randn(16, 8, device="cuda")
        descend(optimizer, (model(x) - x.sum(1, keepdim=True)).square().mean())
    torch.distributed.destroy_process_group()
    return (model,)


torch.manual_seed(0)
if "--count-waits" in sys.argv:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        ends = globals()[sys.argv[1]]()
        torch.cuda.set_sync_debug_mode("default")
    print("waits", sum("called a synchronizing" in str(each.message) for each in caught))
else:
    ends = globals()[sys.argv[1]]()
interruptions.finish(*ends, torch.cuda.get_rng_state())
