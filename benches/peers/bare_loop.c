/* The least that a sampler can cost if it is to survive a hung GPU. It has one thread for each GPU,
 * which makes four NVML calls ten times a second on shared deadlines and does nothing else. */

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { READS = 4, TICK_NANOSECONDS = 100000000 };

static int (*reads[READS])(void *, void *);
static struct timespec start;

static void *symbol(const char *name) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    void *found = library ? dlsym(library, name) : NULL;
    if (!found) {
        fprintf(stderr, "%s\n", dlerror());
        exit(1);
    }
    return found;
}

static void require_success(int code) {
    if (code != 0) {
        fprintf(stderr, "a call failed with code %d\n", code);
        exit(1);
    }
}

static void *sample(void *gpu) {
    for (struct timespec next = start;;) {
        unsigned long long answer[3];
        for (int read = 0; read < READS; read++) {
            require_success(reads[read](gpu, answer));
        }

        next.tv_nsec += TICK_NANOSECONDS;
        next.tv_sec += next.tv_nsec / 1000000000;
        next.tv_nsec %= 1000000000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, NULL);
    }
    return NULL;
}

int main(void) {
    int (*init)(void) = symbol("nvmlInit_v2");
    int (*count_gpus)(unsigned *) = symbol("nvmlDeviceGetCount_v2");
    int (*open_gpu)(unsigned, void **) = symbol("nvmlDeviceGetHandleByIndex_v2");
    reads[0] = symbol("nvmlDeviceGetUtilizationRates");
    reads[1] = symbol("nvmlDeviceGetPowerUsage");
    reads[2] = symbol("nvmlDeviceGetMemoryInfo");
    reads[3] = symbol("nvmlDeviceGetTotalEnergyConsumption");

    unsigned count;
    require_success(init());
    require_success(count_gpus(&count));
    if (count == 0) {
        fprintf(stderr, "no GPU was found\n");
        return 1;
    }

    clock_gettime(CLOCK_MONOTONIC, &start);
    pthread_t thread;
    for (unsigned index = 0; index < count; index++) {
        void *gpu;
        require_success(open_gpu(index, &gpu));
        require_success(pthread_create(&thread, NULL, sample, gpu));
    }
    return pthread_join(thread, NULL);
}
