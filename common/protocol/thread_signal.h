/* How snapctl and CRIU's plugin have one thread run the library's code, in any process of a tree.
 * They queue the signal that glibc keeps for pthread_cancel. Programs cannot block or take it, and
 * glibc's own handler ignores one that comes from outside. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define THREAD_SIGNAL 32

/* With the first of these bits, the signal's value is a random number that is the same throughout
 * one copy. Without it, a dump has interrupted the thread's wait, and bit N says that signal N came
 * for the process meanwhile. */
#define VALUE_IS_COPY 1U
#define VALUE_IS_NEW_INSTANCE 2U

/* One of the sets in its status, such as "SigCgt:", with signal N as bit N. */
static inline uint64_t process_signal_set(pid_t pid, const char *key) {
    char text[64];
    (void)snprintf(text, sizeof text, "/proc/%d/status", pid);
    FILE *status = fopen(text, "re");
    if (!status)
        return 0;
    uint64_t set = 0;
    while (fgets(text, sizeof text, status))
        if (strncmp(text, key, strlen(key)) == 0)
            set = strtoull(text + strlen(key), NULL, 16);
    (void)fclose(status);
    return set << 1;
}

/* The signal would end a process that has no handler, such as one without the library. */
static inline bool thread_signal_is_caught(pid_t pid) {
    return process_signal_set(pid, "SigCgt:") >> THREAD_SIGNAL & 1;
}

/* Returns -1, and sets errno, if it fails. */
static inline long thread_signal_send(pid_t pid, pid_t thread, uint64_t value) {
    siginfo_t info = {.si_signo = THREAD_SIGNAL, .si_code = SI_QUEUE};
    info.si_ptr = (void *)value;
    return syscall(SYS_rt_tgsigqueueinfo, pid, thread, THREAD_SIGNAL, &info);
}
