/* Rulesets stack only so deep. So a process is under one if a child of its can add fewer than we.
 */
#include "tools/snapctl/agent/landlock.h"

#include <errno.h>
#include <linux/landlock.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/snapctl/base/inject.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/own_thread.h"

#define ERESTARTNOINTR 513 /* a signal has come just before a fork; only a tracer sees it */

static const uint64_t handled = LANDLOCK_ACCESS_FS_EXECUTE;

static int count_own_room(void *ret_room) {
    AUTO_CLOSE int ruleset = (int)syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0);
    while (ruleset >= 0 && syscall(SYS_landlock_restrict_self, ruleset, 0) == 0)
        ++*(int *)ret_room;
    return ruleset >= 0 || errno == ENOSYS || errno == EOPNOTSUPP
               ? 0
               : fail_errno(errno, "the agent cannot look for a Landlock ruleset");
}

/* A filter could make a call seem to succeed. */
static long call(pid_t pid, long number, long first, long second, long third) {
    return inject_call(pid, (struct system_call){number, {first, second, third}, true});
}

/* The child has stopped just after the call that made it, and has that call's options. */
static bool has_room(pid_t child, int room) {
    struct user_regs_struct registers;
    if (ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD) < 0 ||
        ptrace(PTRACE_GETREGS, child, 0, &registers) < 0)
        return false;
    registers.rip -= SYSCALL_INSTRUCTION_BYTES;
    long place = (long)registers.rsp, ruleset = -1;
    if (ptrace(PTRACE_SETREGS, child, 0, &registers) == 0 &&
        ptrace(PTRACE_POKEDATA, child, place, handled) == 0 &&
        call(child, SYS_prctl, PR_SET_NO_NEW_PRIVS, 1, 0) == 0)
        ruleset = call(child, SYS_landlock_create_ruleset, place, sizeof handled, 0);
    while (ruleset >= 0 && room && call(child, SYS_landlock_restrict_self, ruleset, 0, 0) == 0)
        room--;
    return !room;
}

int landlock_check(pid_t pid) {
    int room = 0;
    TRY(run_on_own_thread(count_own_room, &room));
    if (!room)
        return 0;
    long inner;
    do
        inner = call(pid, SYS_clone, CLONE_PTRACE, 0, 0); /* whose end brings no signal */
    while (inner < 0 && errno == ERESTARTNOINTR);
    pid_t child = inner < 0 ? -1 : waitpid(-1, NULL, __WALL);
    if (child < 0)
        return fail_errno(errno, "the agent cannot have your process fork, to look for Landlock");
    bool is_free = has_room(child, room);
    int error = errno;
    if (ptrace(PTRACE_SETOPTIONS, child, 0, 0) == 0) { /* so the pid is still its */
        (void)kill(child, SIGKILL);
        (void)waitpid(child, NULL, __WALL);
    }
    (void)call(pid, SYS_wait4, inner, 0, __WALL | WNOHANG);
    if (is_free)
        return 0;
    return error == E2BIG ? fail(OUTCOME_REFUSED, "you are under Landlock, which the agent cannot "
                                                  "keep a dump or a copy to")
                          : fail_errno(error, "the agent cannot look for a Landlock ruleset");
}
