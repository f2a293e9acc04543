/* Usage: graphs SCENARIO... Each has a scene of its own, and takes a step at each `step`. */
#include <string.h>

#include "scene.h"

static const struct scenario *chosen[64];
static struct scene scenes[COUNT_OF(chosen)];
static size_t count;

static const struct scenario *scenario_named(const char *name) {
    const struct scenario *const tables[] = {captured_scenarios, built_scenarios, updated_scenarios,
                                             obstacle_scenarios};
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        for (const struct scenario *scenario = tables[i]; scenario->name; scenario++)
            if (strcmp(scenario->name, name) == 0)
                return scenario;
    give_up(__FILE__, __LINE__, "a known scenario", 0);
}

static void step(void) {
    for (size_t i = 0; i < count; i++) {
        scenes[i].turn++;
        chosen[i]->step(&scenes[i]);
    }
}

static void destroy_execs(void) {
    for (size_t i = 0; i < count; i++)
        CHECK(cuGraphExecDestroy(scenes[i].exec));
}

int main(int argc, char **argv) {
    count = (size_t)argc - 1;
    EXPECT(count <= COUNT_OF(chosen));
    CUcontext context = open_gpu();
    /* Leaves a gap before the module's globals, so that a replay puts them somewhere else. */
    CUmodule earlier = load_kernels();
    result_of(function_of(earlier, "count_up"), NULL);
    CUmodule module = load_kernels();
    for (size_t i = 0; i < count; i++) {
        chosen[i] = scenario_named(argv[i + 1]);
        scene_open(&scenes[i], context, module);
        chosen[i]->build(&scenes[i]);
    }
    CHECK(cuModuleUnload(earlier));
    return serve(COMMANDS({"step", step}, {"destroy_execs", destroy_execs}), NULL);
}
