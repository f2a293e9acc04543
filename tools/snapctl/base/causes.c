#include "tools/snapctl/base/causes.h"

#include "common/base/util.h"

#define SEPARATOR ". Also, "

static int weight(int result) {
    return result == -OUTCOME_DAMAGED ? 3 : result == -OUTCOME_REFUSED ? 2 : result < 0;
}

void causes_add(struct causes *causes, int result) {
    if (result >= 0 || strstr(causes->text, failure_text()))
        return;
    if (weight(result) > weight(causes->result))
        causes->result = result;
    size_t used = strlen(causes->text);
    if (used && used + strlen(SEPARATOR) + strlen(failure_text()) >= sizeof causes->text)
        causes->unlisted++;
    else
        (void)snprintf(causes->text + used, sizeof causes->text - used, "%s%s",
                       used ? SEPARATOR : "", failure_text());
}

int causes_result(const struct causes *causes) {
    if (causes->unlisted)
        return fail(-causes->result, "%s (and %zu more)", causes->text, causes->unlisted);
    return causes->result < 0 ? fail(-causes->result, "%s", causes->text) : 0;
}
