/* A C host that runs a kernel on its own threads, in either of two ways. */

#include <pthread.h>
#include <stdlib.h>

#include "kernel.h"

#define THREADS 4

typedef struct {
    opslib_task task;
    void *argument;
    int64_t index;
    pthread_t thread;
    int is_started;
} Job;

static void *work(void *pointer) {
    Job *job = pointer;
    job->task(job->argument, job->index);
    return NULL;
}

/* A real host would hand the tasks to threads that it keeps. */
static void parallel_for(void *state, opslib_task task, void *argument, int64_t count) {
    Job jobs[count];
    (void)state;
    for (int64_t i = 0; i < count; ++i) {
        jobs[i] = (Job){.task = task, .argument = argument, .index = i};
        jobs[i].is_started = pthread_create(&jobs[i].thread, NULL, work, &jobs[i]) == 0;
        if (!jobs[i].is_started) work(&jobs[i]);
    }
    for (int64_t i = 0; i < count; ++i)
        if (jobs[i].is_started) pthread_join(jobs[i].thread, NULL);
}

typedef struct {
    opslib_entry entry;
    const void *context;
    void *const *tensors;
    char *workspaces;
    int results[THREADS];
} Run;

static void run_part(void *argument, int64_t part) {
    Run *run = argument;
    const int64_t begin = KERNEL_UNITS * part / THREADS, end = KERNEL_UNITS * (part + 1) / THREADS;
    void *workspace = run->workspaces + part * KERNEL_WORKSPACE_SIZE;
    run->results[part] = run->entry(run->context, run->tensors, workspace, begin, end, NULL);
}

/* Each thread takes a part of the window, with a workspace of its own. */
int run_in_parts(opslib_entry entry, const void *context, void *const *tensors) {
    Run run = {entry, context, tensors, malloc(THREADS * (size_t)KERNEL_WORKSPACE_SIZE + 1), {0}};
    if (!run.workspaces) return -1;
    parallel_for(NULL, run_part, &run, THREADS);
    free(run.workspaces);
    for (int part = 0; part < THREADS; ++part)
        if (run.results[part] != OPSLIB_OK) return run.results[part];
    return OPSLIB_OK;
}

/* The kernel shares out each of its steps, which suits graphs too. */
int run_on_lent_threads(opslib_entry entry, const void *context, void *const *tensors) {
    const opslib_pool pool = {parallel_for, NULL};
    void *workspace = malloc((size_t)KERNEL_WORKSPACE_SIZE + 1);
    const int result = workspace ? entry(context, tensors, workspace, 0, KERNEL_UNITS, &pool) : -1;
    free(workspace);
    return result;
}
