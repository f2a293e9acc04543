/* Usage: team PROGRAM... Starts each, and uses no GPU itself. All talk goes through it, so the job
 * has one transcript, and no pipe that a dump would have to leave behind.
 *
 * tell INDEX WORD...  passes a command on, and its reply back
 * kill INDEX          ends a member without warning
 * members             reports their pids */
#include "team.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness/dialogue.h"

static struct member {
    pid_t pid;
    int commands;
    FILE *replies;
} members[TEAM_MAX];
static size_t member_count;

/* NAME@CALL gives that member alone SIMCUDA_FAIL=CALL, and -NAME starts it without the library. */
static void start(struct member *member, char *failing) {
    bool is_plain = *failing == '-';
    failing += is_plain;
    const char *name = strsep(&failing, "@");
    int commands[2], replies[2];
    EXPECT(pipe2(commands, O_CLOEXEC) == 0 && pipe2(replies, O_CLOEXEC) == 0);
    member->pid = fork();
    EXPECT(member->pid >= 0);
    if (member->pid == 0) {
        EXPECT(dup2(commands[0], STDIN_FILENO) >= 0 && dup2(replies[1], STDOUT_FILENO) >= 0);
        EXPECT(!failing || setenv("SIMCUDA_FAIL", failing, 1) == 0);
        EXPECT(!is_plain || unsetenv("LD_PRELOAD") == 0);
        EXPECT(execl(beside_program(".", name), name, NULL) == 0);
    }
    EXPECT(close(commands[0]) == 0 && close(replies[1]) == 0);
    member->commands = commands[1];
    member->replies = fdopen(replies[0], "r");
    EXPECT(member->replies);
}

static const char *reply_of(const struct member *member) {
    static char line[16 * KIB];
    EXPECT(fgets(line, sizeof line, member->replies));
    return line;
}

static struct member *next_member(void) {
    uint64_t index = next_number();
    EXPECT(index < member_count);
    return &members[index];
}

static void tell(void) {
    const struct member *member = next_member();
    EXPECT(dprintf(member->commands, "%s\n", remaining_words()) > 0);
    report_fields_of(reply_of(member));
}

static void kill_member(void) {
    pid_t pid = next_member()->pid;
    EXPECT(kill(pid, SIGKILL) == 0 && waitpid(pid, NULL, 0) == pid);
}

static void list_members(void) {
    for (size_t i = 0; i < member_count; i++)
        report(members[i].pid, "%zu", i);
}

int main(int argc, char **argv) {
    int ends[2];
    member_count = (size_t)argc - 1;
    EXPECT(member_count <= COUNT_OF(members));
    EXPECT(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, ends) == 0);
    EXPECT(dup2(ends[0], TEAM_SENDING_END) >= 0 && dup2(ends[1], TEAM_RECEIVING_END) >= 0);
    for (size_t i = 0; i < member_count; i++)
        start(&members[i], argv[i + 1]);
    for (size_t i = 0; i < member_count; i++)
        reply_of(&members[i]);
    int status =
        serve(COMMANDS({"tell", tell}, {"kill", kill_member}, {"members", list_members}), NULL);
    for (size_t i = 0; i < member_count; i++)
        EXPECT(close(members[i].commands) == 0);
    for (int ending; wait(&ending) > 0;)
        EXPECT(ending == 0);
    return status;
}
