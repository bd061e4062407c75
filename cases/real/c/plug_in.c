/* The example plug-in, with the fault or the claims that its first argument names. The fault
 * strikes at the stop whose number is the second argument, or at every stop if that is 0.
 */
#define main example_main
#include "../../../plug-ins/frame_pointer.c"
#undef main

#include <unistd.h>

static const char *fault;
static uint64_t at;

static int is(const char *name) { return !strcmp(fault, name); }

static const char *misbehave(const fc_stop *stop) {
    uint64_t words[] = {stop->number, 0, UINT64_MAX / 16, 0};
    uint32_t huge[] = {FC_ANSWER, UINT32_MAX};
    if (at && stop->number != at) return unwind(stop);
    if (is("crash")) abort();
    if (is("exit")) exit(0);
    if (is("close")) fclose(stdout);
    while (is("hang") || is("close")) pause();
    while (is("flood")) puts("debugging output");
    while (is("flood-reads")) fc_send(FC_READ, &stop->pc, 8, "");
    if (is("huge")) fc_put(huge, sizeof huge);
    if (is("count")) fc_send(FC_ANSWER, words, sizeof words, "");
    if (is("number")) fc_state.stop.number++;
    if (is("lie")) return fc_frame(stop->pc, stop->registers[stop->arch == FC_X86_64 ? 7 : 31]), (char *)NULL;
    const char *reason = unwind(stop);
    if (is("no-sp") || is("wrong-sp")) {
        for (size_t offset = 8; offset < fc_state.frames.size; offset += 16) fc_state.frames.bytes[offset] ^= 8;
    }
    if (is("inlined")) fc_scope(1, 12345, FC_NONE);
    return reason;
}

int main(int count, char **arguments) {
    fault = arguments[1];
    at = count > 2 ? strtoull(arguments[2], NULL, 10) : 0;
    uint64_t claims = (is("calls") ? 0 : FC_EVERY_INSTRUCTION) | (is("no-sp") ? 0 : FC_CALLER_SP) | (is("inlined") ? FC_INLINED : 0);
    uint64_t future[] = {2};
    if (is("version")) fc_send(FC_CLAIMS, future, sizeof future, "");
    fc_unwinder unwinder = {"<odd> & \033[2J", is("arm") ? FC_ARM : FC_X86_64 | FC_AARCH64, claims, misbehave, NULL, NULL, NULL};
    return fc_serve(&unwinder);
}
