/* A stand-in for libcuda.so.1, over the GPUs of nvml.c. STAND_IN_CUDA is its version, as in 12080.
   STAND_IN_CUDA_ERROR is what cuInit returns. With STAND_IN_LAST_IS_FASTEST, CUDA's default order is NVML's reversed.
   As in the real one, cuInit reads the variables once, and fails in the fork of a process that has called it. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };

static int started_by, visible[64], count;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

int cuDriverGetVersion(int *version) {
    *version = setting("STAND_IN_CUDA", 12080);
    return SUCCESS;
}

int cuInit(unsigned flags) {
    if (started_by) return started_by == getpid() ? SUCCESS : NOT_INITIALIZED;
    if (getenv("STAND_IN_CUDA_ERROR")) return setting("STAND_IN_CUDA_ERROR", 0);
    int all = setting("STAND_IN_GPUS", 0);
    int is_reversed = getenv("STAND_IN_LAST_IS_FASTEST") && strcmp(getenv("CUDA_DEVICE_ORDER") ?: "", "PCI_BUS_ID");
    char *names = strdup(getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3,4,5,6,7");
    for (char *name = strtok(names, ","); name; name = strtok(NULL, ",")) {
        int is_uuid = !strncmp(name, "GPU-", 4), number = atoi(name + 4 * is_uuid);
        if (number < 0 || number >= all) break;
        visible[count++] = is_reversed && !is_uuid ? all - 1 - number : number;
    }
    if (count) started_by = getpid();
    return count ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int *found) {
    *found = count;
    return started_by == getpid() ? SUCCESS : NOT_INITIALIZED;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return started_by != getpid() ? NOT_INITIALIZED : ordinal < count ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    memset(uuid, 0, 16);
    uuid[0] = visible[device] << 4 | 0xa, uuid[1] = 0xbc, uuid[2] = 0xde, uuid[3] = 0xf0;
    return SUCCESS;
}
