#include "actor.h"

#include "dialogue.h"

static void *act(void *argument) {
    struct actor *actor = argument;
    while (sem_wait(&actor->handed) == 0) {
        actor->task();
        sem_post(&actor->finished);
    }
    return NULL;
}

void actor_start(struct actor *actor) {
    EXPECT(sem_init(&actor->handed, 0, 0) == 0 && sem_init(&actor->finished, 0, 0) == 0);
    EXPECT(pthread_create(&actor->thread, NULL, act, actor) == 0);
}

void actor_run(struct actor *actor, void (*task)(void)) {
    actor->task = task;
    sem_post(&actor->handed);
    EXPECT(sem_wait(&actor->finished) == 0);
}
