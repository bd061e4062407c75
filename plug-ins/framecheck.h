/* A client for framecheck's plug-in protocol, version 1, for C99 and C++ on a little-endian host.
 * Include it in one file, fill in an fc_unwinder, and return fc_serve() from main.
 * docs/plug-ins.md has the protocol. Standard output belongs to it: print to standard error.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef FRAMECHECK_H
#define FRAMECHECK_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Architectures, claims, and a scope's frame or line where it has none. */
enum { FC_X86_64 = 1, FC_AARCH64 = 2, FC_ARM = 4 };
enum { FC_EVERY_INSTRUCTION = 1, FC_CALLER_SP = 2, FC_INLINED = 4, FC_TABLES = 8 };
#define FC_NONE UINT64_MAX

/* A thread just before one instruction. */
typedef struct {
    uint64_t number, may_read, pc, status;
    uint64_t registers[32]; /* by DWARF number */
    uint64_t arch;
} fc_stop;

typedef struct {
    const char *name;
    uint64_t arches, claims;
    /* Calls fc_frame for each frame, the stop's own first. Returns NULL if those are all, and
     * otherwise the reason why it has stopped. */
    const char *(*unwind)(const fc_stop *stop);
    /* These may be NULL. Their arguments last only until they return. */
    void (*load)(const char *name, uint64_t bias, const uint8_t *file, size_t size);
    void (*unload)(const char *name, uint64_t bias);
    void (*hint)(const char *text);
} fc_unwinder;

/* Copies the target's memory. Returns 0 if some of it is unreadable. */
static inline int fc_read(uint64_t address, void *into, size_t size);
/* Adds a machine frame to the answer. */
static inline void fc_frame(uint64_t pc, uint64_t sp);
/* Adds a logical frame, newest first. `frame` is the index of its machine frame. */
static inline void fc_scope(uint64_t frame, uint64_t function, uint64_t line);
/* Answers stops until there are no more. Returns the exit status. */
static inline int fc_serve(const fc_unwinder *unwinder);

/* The rest is private. */

enum { FC_HELLO = 1, FC_TARGET, FC_MODULE, FC_UNLOAD, FC_MEMORY, FC_FORGET, FC_STOP, FC_HINT, FC_DONE };
enum { FC_CLAIMS = 101, FC_ANSWER, FC_READ };
enum { FC_PAGE = 4096, FC_BUCKETS = 1024 };

typedef struct { uint8_t *bytes; size_t size, room; } fc_buffer;
typedef struct fc_page { struct fc_page *next; uint64_t start; uint8_t bytes[FC_PAGE]; } fc_page;

static struct {
    fc_stop stop;
    fc_buffer body, frames, scopes;
    fc_page *pages[FC_BUCKETS];
} fc_state;

static inline void *fc_checked(void *memory) {
    if (!memory) {
        fputs("framecheck.h: out of memory\n", stderr);
        exit(1);
    }
    return memory;
}

/* Makes room for `size` more bytes and a zero, and returns where they go. */
static inline uint8_t *fc_grow(fc_buffer *buffer, size_t size) {
    if (buffer->size + size >= buffer->room) {
        buffer->room = 2 * buffer->size + size + 1;
        buffer->bytes = (uint8_t *)fc_checked(realloc(buffer->bytes, buffer->room));
    }
    buffer->size += size;
    buffer->bytes[buffer->size] = 0;
    return buffer->bytes + buffer->size - size;
}

static inline void fc_frame(uint64_t pc, uint64_t sp) {
    uint64_t words[] = {pc, sp};
    memcpy(fc_grow(&fc_state.frames, sizeof words), words, sizeof words);
}

static inline void fc_scope(uint64_t frame, uint64_t function, uint64_t line) {
    uint64_t words[] = {frame, function, line};
    memcpy(fc_grow(&fc_state.scopes, sizeof words), words, sizeof words);
}

static inline void fc_put(const void *bytes, size_t size) {
    if (size) fwrite(bytes, 1, size, stdout);
}

/* Sends `size` bytes of words; for an answer, its frames and scopes; then `text`. */
static inline void fc_send(uint32_t kind, const uint64_t *words, size_t size, const char *text) {
    size_t frames = kind == FC_ANSWER ? fc_state.frames.size : 0;
    size_t scopes = kind == FC_ANSWER ? fc_state.scopes.size : 0;
    uint32_t header[] = {kind, (uint32_t)(size + frames + scopes + strlen(text))};
    fc_put(header, sizeof header);
    fc_put(words, size);
    fc_put(fc_state.frames.bytes, frames);
    fc_put(fc_state.scopes.bytes, scopes);
    fc_put(text, strlen(text));
    fflush(stdout);
}

static inline uint64_t fc_word(size_t index) {
    uint64_t word;
    memcpy(&word, fc_state.body.bytes + 8 * index, sizeof word);
    return word;
}

/* The link that leads to the page of `address`, or would. */
static inline fc_page **fc_link(uint64_t address) {
    fc_page **link = &fc_state.pages[address / FC_PAGE % FC_BUCKETS];
    while (*link && (*link)->start != address - address % FC_PAGE) link = &(*link)->next;
    return link;
}

/* Takes one message, and keeps any memory in it. Returns its kind, or 0 at the end. */
static inline uint32_t fc_receive(void) {
    uint32_t header[2];
    fc_state.body.size = 0;
    if (fread(header, sizeof header, 1, stdin) != 1) return 0;
    if (fread(fc_grow(&fc_state.body, header[1]), 1, header[1], stdin) != header[1]) return 0;
    if (header[0] == FC_MEMORY) {
        uint64_t address = fc_word(0);
        fc_page **link = fc_link(address);
        if (!*link) *link = (fc_page *)fc_checked(calloc(1, sizeof **link));
        (*link)->start = address - address % FC_PAGE;
        memcpy((*link)->bytes + address % FC_PAGE, fc_state.body.bytes + 8, header[1] - 8);
    }
    return header[0];
}

static inline int fc_read(uint64_t address, void *into, size_t size) {
    while (size) {
        size_t offset = address % FC_PAGE, part = size < FC_PAGE - offset ? size : FC_PAGE - offset;
        if (!*fc_link(address) && fc_state.stop.may_read) {
            fc_send(FC_READ, &address, sizeof address, "");
            while (fc_receive() == FC_MEMORY) {}
        }
        if (!*fc_link(address)) return 0;
        memcpy(into, (*fc_link(address))->bytes + offset, part);
        address += part, into = (uint8_t *)into + part, size -= part;
    }
    return 1;
}

static inline void fc_forget(void) {
    for (fc_page **bucket = fc_state.pages; bucket < fc_state.pages + FC_BUCKETS; bucket++) {
        while (*bucket) {
            fc_page *page = *bucket;
            *bucket = page->next;
            free(page);
        }
    }
}

static inline void fc_load(const fc_unwinder *unwinder) {
    size_t length = fc_word(1);
    char *name = (char *)fc_checked(calloc(1, length + 1));
    memcpy(name, fc_state.body.bytes + 16, length);
    unwinder->load(name, fc_word(0), fc_state.body.bytes + 16 + length, fc_state.body.size - 16 - length);
    free(name);
}

static inline void fc_answer(const fc_unwinder *unwinder) {
    memcpy(&fc_state.stop, fc_state.body.bytes, 8 * 36);
    fc_state.frames.size = fc_state.scopes.size = 0;
    const char *reason = unwinder->unwind(&fc_state.stop);
    uint64_t words[] = {fc_state.stop.number, reason != NULL, fc_state.frames.size / 16, fc_state.scopes.size / 24};
    fc_send(FC_ANSWER, words, sizeof words, reason ? reason : "");
}

static inline int fc_serve(const fc_unwinder *unwinder) {
    uint64_t claims[] = {1, unwinder->arches, unwinder->claims};
    for (uint32_t kind; (kind = fc_receive());) {
        const char *text = (const char *)fc_state.body.bytes;
        if (kind == FC_HELLO) fc_send(FC_CLAIMS, claims, sizeof claims, unwinder->name);
        if (kind == FC_TARGET) fc_state.stop.arch = fc_word(0);
        if (kind == FC_MODULE && unwinder->load) fc_load(unwinder);
        if (kind == FC_UNLOAD && unwinder->unload) unwinder->unload(text + 8, fc_word(0));
        if (kind == FC_FORGET) fc_forget();
        if (kind == FC_STOP) fc_answer(unwinder);
        if (kind == FC_HINT && unwinder->hint) unwinder->hint(text);
    }
    return 0;
}

#endif
