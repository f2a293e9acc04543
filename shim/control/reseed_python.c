#include "shim/control/reseed_python.h"

#include <stdatomic.h>

#include "common/base/util.h"
#include "shim/core/dynamic_section.h"

#define PY_FILE_INPUT 257

/* A new state follows from the old one and the seed alone, so that generators which were equal stay
 * equal, and others stay different. Seeds are numbers, since other kinds make `random` import more.
 * A module may be half imported, or be some other one of that name. One that is not a plain module
 * may load itself when it is touched. */
static const char script[] = "def mix_random(random):\n"
                             "    random.seed(random.getrandbits(256) << 64 | seed)\n"
                             "def mix_numpy(random):\n"
                             "    random.seed([*random.bytes(32), *seed.to_bytes(8, 'little')])\n"
                             "def apply(name, action):\n"
                             "    try:\n"
                             "        if type(modules[name]) is type(modules['sys']):\n"
                             "            action(modules[name])\n"
                             "    except Exception:\n"
                             "        pass\n"
                             "def entropy():\n"
                             "    return modules['posix'].urandom(48)\n"
                             "if seed:\n"
                             "    apply('random', mix_random)\n"
                             "    apply('numpy.random', mix_numpy)\n"
                             "apply('_ssl', lambda ssl: ssl.RAND_add(entropy(), 48))\n"
                             "apply('cryptography.hazmat.bindings._rust',\n"
                             "      lambda rust: rust._openssl.lib.RAND_add(entropy(), 48, 48))\n";

/* The objects' type is private to Python, and needs no name. */
static struct {
    int (*Py_IsInitialized)(void);
    int (*PyGILState_Ensure)(void);
    void (*PyGILState_Release)(int state);
    int (*PyGILState_Check)(void);
    void *(*PyGILState_GetThisThreadState)(void);
    void *(*PyImport_GetModuleDict)(void);
    void *(*Py_BuildValue)(const char *format, ...);
    void *(*PyRun_StringFlags)(const char *text, int start, void *globals, void *locals,
                               void *flags);
    void (*PyErr_Clear)(void);
    void (*Py_DecRef)(void *object);
} python;

static atomic_bool is_found;

#define FIND(name) (python.name = dynamic_function(library, #name))

bool python_find(const struct dl_phdr_info *library) {
    if (!is_found)
        is_found = FIND(Py_IsInitialized) && FIND(PyGILState_Ensure) && FIND(PyGILState_Release) &&
                   FIND(PyGILState_Check) && FIND(PyGILState_GetThisThreadState) &&
                   FIND(PyImport_GetModuleDict) && FIND(Py_BuildValue) && FIND(PyRun_StringFlags) &&
                   FIND(PyErr_Clear) && FIND(Py_DecRef) && python.Py_IsInitialized();
    return is_found;
}

bool python_knows_thread(void) {
    return is_found && python.Py_IsInitialized() && python.PyGILState_GetThisThreadState();
}

bool python_thread_has_gil(void) {
    return python.PyGILState_Check();
}

/* If Python shuts down while this waits, it treats the thread as one of its daemon threads. */
void python_reseed(uint64_t seed) {
    if (!python.Py_IsInitialized())
        return;
    int state = python.PyGILState_Ensure();
    void *globals = python.Py_BuildValue("{sOsK}", "modules", python.PyImport_GetModuleDict(),
                                         "seed", (unsigned long long)seed);
    if (globals)
        python.Py_DecRef(python.PyRun_StringFlags(script, PY_FILE_INPUT, globals, globals, NULL));
    python.PyErr_Clear();
    python.Py_DecRef(globals);
    python.PyGILState_Release(state);
}
