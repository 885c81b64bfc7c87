/* A stand-in for libnvidia-ml.so.1. GPU i has (i + 1) GiB, and is near the CPU named in STAND_IN_CPU_i.
   STAND_IN_GPUS counts them; below zero, the driver is not loaded. STAND_IN_LOST has fallen off the bus.
   STAND_IN_MIG is divided into two instances, in the first and third of its seven places.
   STAND_IN_BUSY is every GPU's utilization in percent; without it, that is not known.
   The file named i in the folder STAND_IN_PROCESSES lists the processes that compute on GPU i while they live.
   Each has STAND_IN_MIB of memory. STAND_IN_WORKING is the one that has worked of late, or 0; without it, that is not
   known. STAND_IN_MODE is the compute mode. With STAND_IN_UNIFIED a GPU has no memory of its own, as a GB10. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15 };
enum { FIRST_INSTANCE = 100 };

static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : -1; }
static int index_of(void *device) { return (int)(long)device - 1; }

int nvmlInitWithFlags(unsigned flags) { return setting("STAND_IN_GPUS") < 0 ? DRIVER_NOT_LOADED : SUCCESS; }
int nvmlSystemGetDriverVersion(char *version, unsigned length) { return snprintf(version, length, "570.0") < 0; }
int nvmlDeviceGetName(void *device, char *name, unsigned length) { return snprintf(name, length, "Stand-in") < 0; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = setting("STAND_IN_GPUS");
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    *device = (void *)(long)(index + 1);
    return (int)index == setting("STAND_IN_LOST") ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetUUID(void *device, char *uuid, unsigned length) {
    snprintf(uuid, length, index_of(device) < FIRST_INSTANCE ? "GPU-%dabc-def" : "MIG-%d", index_of(device));
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(void *device, unsigned long long *total_free_used) {
    total_free_used[0] = (index_of(device) + 1ULL) << 30;
    return getenv("STAND_IN_UNIFIED") ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetUtilizationRates(void *device, unsigned *gpu_memory) {
    gpu_memory[0] = gpu_memory[1] = setting("STAND_IN_BUSY");
    return setting("STAND_IN_BUSY") < 0 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetCpuAffinity(void *device, unsigned words, unsigned long *mask) {
    char name[32];
    snprintf(name, sizeof name, "STAND_IN_CPU_%d", index_of(device));
    int cpu = setting(name), bits = 8 * sizeof *mask;
    if (cpu < 0) return NOT_SUPPORTED;
    if (cpu / bits < (int)words) mask[cpu / bits] = 1UL << cpu % bits;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(void *device, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return index_of(device) == setting("STAND_IN_MIG") ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(void *device, unsigned *count) {
    *count = 7;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(void *device, unsigned index, void **instance) {
    *instance = (void *)(long)(FIRST_INSTANCE + index + 1);
    return index == 0 || index == 2 ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetIndex(void *device, unsigned *index) {
    *index = index_of(device);
    return index_of(device) < FIRST_INSTANCE ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetComputeMode(void *device, int *mode) {
    *mode = getenv("STAND_IN_MODE") ? setting("STAND_IN_MODE") : 0;
    return SUCCESS;
}

struct sample { unsigned pid; unsigned long long time; unsigned compute, memory, encoder, decoder; };

int nvmlDeviceGetProcessUtilization(void *device, struct sample *samples, unsigned *count, unsigned long long since) {
    if (setting("STAND_IN_WORKING") < 0) return NOT_SUPPORTED;
    *count = 1;
    if (!samples) return INSUFFICIENT_SIZE;
    samples[0] = (struct sample){.pid = setting("STAND_IN_WORKING"), .compute = 30};
    return samples[0].pid ? SUCCESS : NOT_FOUND;
}

struct process { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; };

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, struct process *processes) {
    char path[4096];
    unsigned pid, found = 0, room = *count;
    snprintf(path, sizeof path, "%s/%d", getenv("STAND_IN_PROCESSES") ?: "/nonexistent", index_of(device));
    FILE *file = fopen(path, "r");
    while (file && fscanf(file, "%u", &pid) == 1) {
        snprintf(path, sizeof path, "/proc/%u/exe", pid);
        if (access(path, F_OK) != 0 && errno != EACCES) continue;
        if (found < room) processes[found] = (struct process){.pid = pid, .memory = (long long)abs(setting("STAND_IN_MIB")) << 20};
        found++;
    }
    if (file) fclose(file);
    *count = found;
    return found > room ? INSUFFICIENT_SIZE : SUCCESS;
}
