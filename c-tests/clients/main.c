/* `client --list`, or `client CASE...`. */
#include "client.h"

#include <sys/wait.h>

static struct Case {
    const char *name, *traits;
    void (*run)(void);
} cases[512];
static int case_count;
static const char *program, *running = "client";

void add_case(const char *name, const char *traits, void (*run)(void)) {
    REQUIRE(case_count < 512);
    cases[case_count++] = (struct Case){name, traits, run};
}

void require(bool holds, const char *text, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s: %s:%d: wrong: %s\n", running, basename(file), line, text);
    exit(EXIT_WRONG);
}

void expect_status(CUresult wanted, CUresult found, const char *text, const char *file, int line) {
    if (found == wanted) return;
    fprintf(stderr, "%s: %s:%d: status %d, not %d: %.100s\n", running, basename(file), line, found, wanted, text);
    exit(wanted == CUDA_SUCCESS ? EXIT_CUDA_ERROR : EXIT_WRONG);
}

pid_t start_case(const char *name, const void *input, size_t bytes) {
    int ends[2];
    REQUIRE(!pipe(ends) && write(ends[1], input, bytes) == (ssize_t)bytes && !close(ends[1]));
    pid_t child = fork();
    if (child == 0) {
        dup2(ends[0], STDIN_FILENO);
        execlp(program, program, name, NULL);
        _exit(EXIT_WRONG);
    }
    REQUIRE(!close(ends[0]));
    return child;
}

int exit_status_of(pid_t child) {
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && WIFEXITED(status));
    return WEXITSTATUS(status);
}

static void run(const char *name) {
    const struct Case *found = cases;
    running = name;
    while (found < cases + case_count && strcmp(found->name, name)) found++;
    require(found < cases + case_count, "there is no such case", __FILE__, __LINE__);
    bool bare = strstr(found->traits, "bare");
    if (!bare) enter_device(0);
    found->run();
    if (!bare) leave();
    printf("ok %s\n", name);
    fflush(stdout);
}

int main(int count, char **arguments) {
    if (count == 2 && !strcmp(arguments[1], "--list")) {
        for (int i = 0; i < case_count; i++) printf("%s %s\n", cases[i].name, cases[i].traits);
        return 0;
    }
    REQUIRE(count > 1);
    program = arguments[0];
    for (int i = 1; i < count; i++) run(arguments[i]);
    return 0;
}
