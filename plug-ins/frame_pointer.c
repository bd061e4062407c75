/* A plug-in that follows frame pointers.
 *
 *     cc -O2 plug-ins/frame_pointer.c -o frame_pointer
 *     framecheck run --unwinder exec:./frame_pointer
 */
#include "framecheck.h"

static const char *unwind(const fc_stop *stop) {
    int is_x86 = stop->arch == FC_X86_64;
    uint64_t fp = stop->registers[is_x86 ? 6 : 29], sp = stop->registers[is_x86 ? 7 : 31];
    /* On aarch64, a return address may have an authentication code in its top bits. */
    uint64_t address_bits = is_x86 ? UINT64_MAX : UINT64_MAX >> 16;
    fc_frame(stop->pc, sp);
    while (fp) {
        uint64_t record[2];
        if (fp < sp || !fc_read(fp, record, sizeof record)) return "the frame pointer leads out of the stack";
        sp = fp + sizeof record;
        fp = record[0];
        fc_frame(record[1] & address_bits, sp);
    }
    return NULL;
}

int main(void) {
    fc_unwinder unwinder = {"c-example", FC_X86_64 | FC_AARCH64, FC_EVERY_INSTRUCTION | FC_CALLER_SP, unwind, NULL, NULL, NULL};
    return fc_serve(&unwinder);
}
