#include "common/base/failure.h"
#include "tools/snapctl/cli/arguments.h"

int command_pull(const struct arguments *arguments) {
    (void)arguments;
    return fail(OUTCOME_FAILED, "not built yet");
}
