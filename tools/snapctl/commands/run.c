#include "tools/snapctl/host/launch.h"

int command_run(const struct arguments *arguments) {
    return launch(arguments);
}
