// Threads, a semaphore, a clock and memory, from the system's own library on 64-bit Linux, macOS and Windows.
#pragma once

#include "step.h"

typedef void *Routine(void *argument);

#ifdef _WIN32
void *CreateThread(void *security, uint64_t stack, Routine *start, void *argument, uint32_t flags, uint32_t *id);
void *CreateSemaphoreW(void *security, int initial, int most, const void *name);
void *VirtualAlloc(void *address, uint64_t bytes, uint32_t type, uint32_t protection);
uint32_t WaitForSingleObject(void *handle, uint32_t milliseconds);
int ReleaseSemaphore(void *semaphore, int count, int *before), SwitchToThread(void);
int QueryPerformanceCounter(i64 *ticks), QueryPerformanceFrequency(i64 *rate);
enum { MEM_COMMIT_AND_RESERVE = 0x3000, PAGE_READWRITE = 4 };

typedef void *Alarm;
INLINE void make_alarm(Alarm *alarm) { *alarm = CreateSemaphoreW(0, 0, __INT32_MAX__, 0); }
INLINE void sleep_on(Alarm *alarm) { WaitForSingleObject(*alarm, __UINT32_MAX__); }
INLINE void wake_one(Alarm *alarm) { ReleaseSemaphore(*alarm, 1, 0); }

INLINE void start_thread(Routine *routine, void *argument) { CreateThread(0, 0, routine, argument, 0, 0); }
INLINE void yield_core(void) { SwitchToThread(); }
INLINE void *allocate(i64 alignment, i64 bytes) { return VirtualAlloc(0, bytes, MEM_COMMIT_AND_RESERVE, PAGE_READWRITE); }

INLINE double now(void) {
    i64 ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks / rate;
}
#else

#ifdef __APPLE__
// macOS has no unnamed POSIX semaphores, so these are Mach's.
extern unsigned mach_task_self_;
int semaphore_create(unsigned task, unsigned *semaphore, int policy, int value);
int semaphore_wait(unsigned semaphore), semaphore_signal(unsigned semaphore);
enum { CLOCK_MONOTONIC = 6 };

typedef unsigned Alarm;
INLINE void make_alarm(Alarm *alarm) { semaphore_create(mach_task_self_, alarm, 0, 0); }
INLINE void sleep_on(Alarm *alarm) { while (semaphore_wait(*alarm)) {} }
INLINE void wake_one(Alarm *alarm) { semaphore_signal(*alarm); }
#else
typedef struct { i64 opaque[4]; } Alarm;
int sem_init(Alarm *semaphore, int shared, unsigned value), sem_wait(Alarm *semaphore), sem_post(Alarm *semaphore);
enum { CLOCK_MONOTONIC = 1 };

INLINE void make_alarm(Alarm *alarm) { sem_init(alarm, 0, 0); }
INLINE void sleep_on(Alarm *alarm) { while (sem_wait(alarm)) {} }
INLINE void wake_one(Alarm *alarm) { sem_post(alarm); }
#endif

typedef unsigned long pthread_t;
struct timespec { i64 tv_sec, tv_nsec; };
int pthread_create(pthread_t *thread, const void *attributes, Routine *start, void *argument);
int sched_yield(void), clock_gettime(int clock, struct timespec *time);
void *aligned_alloc(__SIZE_TYPE__ alignment, __SIZE_TYPE__ bytes);

INLINE void start_thread(Routine *routine, void *argument) { pthread_create(&(pthread_t){0}, 0, routine, argument); }
INLINE void yield_core(void) { sched_yield(); }
INLINE void *allocate(i64 alignment, i64 bytes) { return aligned_alloc(alignment, bytes); }

INLINE double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}
#endif
