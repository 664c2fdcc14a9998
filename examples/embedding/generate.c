/* Answers a prompt with the language model that export_llama.py wrote to DIR:

       cc generate.c -IDIR DIR/llama.o -lm -o generate
       ./generate DIR/llama.constants TOKENS
*/

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"
#include "text.h"

#define COUNT(array) ((int64_t)(sizeof(array) / sizeof(*(array))))

static void *constants, *workspace, *tensors[LLAMA_SLOT_COUNT + 1];

static void require(int condition, const char *fault) {
    if (condition) return;
    fprintf(stderr, "%s\n", fault);
    exit(1);
}

static void *zeros(size_t size) {
    void *memory = aligned_alloc(64, size / 64 * 64 + 64);
    require(memory != NULL, "out of memory");
    return memset(memory, 0, size);
}

static void set_up(const char *path) {
    FILE *file = fopen(path, "rb");
    require(file != NULL, "the constants cannot be read");
    constants = zeros(LLAMA_CONSTANTS_SIZE);
    const int status = llama_init(constants, fread(constants, 1, LLAMA_CONSTANTS_SIZE, file));
    fclose(file);
    require(status != OPSLIB_BAD_CONSTANTS, "the constants are damaged, or of another export");
    require(status == OPSLIB_OK, "this CPU cannot run " LLAMA_TARGET);

    workspace = zeros(LLAMA_WORKSPACE_SIZE);
    for (int n = 0; n < LLAMA_SLOT_COUNT; ++n) {
        /* The cache X is also the output new_X, so a run writes only its new rows. */
        const char *name = llama_slots[n].name;
        for (int k = 0; k < n && !strncmp(name, "new_", 4); ++k) {
            if (!strcmp(name + 4, llama_slots[k].name)) tensors[n] = tensors[k];
        }
        if (!tensors[n]) tensors[n] = zeros(llama_slots[n].nbytes);
    }
}

/* Reads more tokens, and gives the likeliest next one. */
static int64_t next_after(const int64_t *ids, int64_t count) {
    static int64_t length;
    require(length + count <= CAPACITY, "the cache is full");
    for (int64_t size; count > 0; ids += size, count -= size) {
        size = opslib_min(count, llama_dims[0].max);
        memcpy(tensors[LLAMA_INPUT_IDS], ids, size * sizeof(*ids));
        *(int64_t *)tensors[LLAMA_INPUT_START] = length;
        int64_t *positions = tensors[LLAMA_INPUT_POSITIONS];
        for (int64_t n = 0; n < size; ++n) positions[n] = length++;
        *(int64_t *)tensors[LLAMA_INPUT_END] = length;
        tensors[LLAMA_SLOT_COUNT] = &size;
        const int result = llama_run(constants, tensors, workspace, 0, LLAMA_UNITS, NULL);
        require(result == OPSLIB_OK, "the model failed");
    }
    const float *logits = tensors[LLAMA_OUTPUT_LOGITS];
    int64_t best = 0;
    for (int64_t n = 1; n < COUNT(token_starts) - 1; ++n) {
        if (logits[n] > logits[best]) best = n;
    }
    return best;
}

static int is_end(int64_t token) {
    for (int64_t n = 0; n < COUNT(end_tokens); ++n) {
        if (token == end_tokens[n]) return 1;
    }
    return 0;
}

int main(int count, char **arguments) {
    require(count == 3, "needs the constants, and the most tokens to generate");
    set_up(arguments[1]);
    int64_t token = 0;
    for (int n = 0; n < atoi(arguments[2]); ++n) {
        token = n ? next_after(&token, 1) : next_after(prompt, COUNT(prompt));
        if (is_end(token)) break;
        const int start = token_starts[token];
        fwrite(token_bytes + start, 1, token_starts[token + 1] - start, stdout);
        fflush(stdout);
    }
    puts("");
    return 0;
}
