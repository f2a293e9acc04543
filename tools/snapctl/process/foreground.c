#include "tools/snapctl/process/foreground.h"

#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define KILLED_BASE 128 /* as a shell reports a signal */

static sigset_t passed_signals(void) {
    sigset_t signals;
    sigfillset(&signals);
    sigdelset(&signals, SIGTTIN);
    sigdelset(&signals, SIGTTOU);
    return signals;
}

void foreground_hold_signals(bool hold) {
    sigset_t signals = passed_signals();
    (void)sigprocmask(hold ? SIG_BLOCK : SIG_UNBLOCK, &signals, NULL);
}

/* A terminal signals a whole group. Our child is in ours, and has had it; a copy is not. */
static void pass_on(const struct signalfd_siginfo *info, pid_t pid) {
    int signal = (int)info->ssi_signo;
    pid_t group = getpgid(pid);
    bool apart = group > 1 && group != getpgrp();
    if (signal == SIGTSTP) {
        (void)kill(apart ? -group : pid, SIGSTOP);
        (void)raise(SIGSTOP);
    } else if (info->ssi_code != SI_KERNEL && signal != SIGCONT) {
        (void)kill(pid, signal);
    } else if (apart || signal == SIGCONT) {
        (void)kill(apart ? -group : pid, signal);
    }
}

static int exit_code(int status) {
    return WIFEXITED(status) ? WEXITSTATUS(status) : KILLED_BASE + WTERMSIG(status);
}

int foreground_wait(pid_t pid, const struct init *init) {
    sigset_t signals = passed_signals();
    AUTO_CLOSE int arrivals = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
    struct pollfd fds[] = {{arrivals, POLLIN, 0}, {init ? init->socket : -1, POLLIN, 0}};
    for (;;) {
        int status;
        for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;)
            if (ended == pid)
                return exit_code(status);
        (void)poll(fds, COUNT_OF(fds), -1);
        if (fds[1].revents)
            return exit_code(init_root_status(init));
        struct signalfd_siginfo info;
        if (read(arrivals, &info, sizeof info) == sizeof info && info.ssi_signo != SIGCHLD &&
            info.ssi_signo != SIGPIPE)
            pass_on(&info, pid);
    }
}
