/* Two processes on one simulated card. */
#define _POSIX_C_SOURCE 200809L
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "simulator.h"

static void send_bytes(int socket, const void *bytes, size_t len) { CHECK(write(socket, bytes, len) == (ssize_t)len); }

static size_t receive_bytes(int socket, void *bytes, size_t room) {
    ssize_t len = read(socket, bytes, room);
    CHECK(len > 0);
    return (size_t)len;
}

static void importer(int socket) {
    couloir_pool pool = open_pool(COULOIR_BACKEND_ACL, 2 * MIB);
    uint64_t id;
    OK(couloir_pool_process_id(pool, &id));
    send_bytes(socket, &id, sizeof id);

    char bytes[1024], text[8];
    size_t len = receive_bytes(socket, bytes, sizeof bytes);
    couloir_import imported;
    couloir_range range;
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_import(pool, bytes, len - 1, &imported));
    SAYS("cut short");
    OK(couloir_pool_import(pool, bytes, len, &imported));
    OK(couloir_import_range(imported, &range));
    CHECK(range.len == 5 * MIB && stats_of(pool).imported_bytes == 6 * MIB);
    OK(couloir_ascend_copy_to_host(range.addr, text, sizeof text, 0));
    CHECK(!strcmp(text, "weights"));
    OK(couloir_import_destroy(imported));
    GIVES(COULOIR_BAD_HANDLE, couloir_import_range(imported, &range));
    CHECK(stats_of(pool).imported_bytes == 0);
    OK(couloir_pool_destroy(pool));
}

static void exporter(int socket) {
    couloir_pool pool = open_pool(COULOIR_BACKEND_ACL, 0);
    couloir_request request = COULOIR_INIT(couloir_request);
    request.size = 5 * MIB;
    request.own_pages = true;
    couloir_range block, bytes;
    OK(couloir_pool_allocate_with(pool, &request, &block));
    OK(couloir_pool_write(pool, block.addr, "weights", 8));

    uint64_t id;
    couloir_export exported;
    receive_bytes(socket, &id, sizeof id);
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_export(pool, block.addr, request.size, NULL, 1, &exported));
    OK(couloir_pool_export(pool, block.addr, request.size, &id, 1, &exported));
    OK(couloir_export_bytes(exported, &bytes));
    send_bytes(socket, bytes.addr, bytes.len);
    GIVES(COULOIR_PINNED, couloir_pool_suspend(pool, COULOIR_CONTENTS_SAVE));
    SAYS("5.00 MiB at 0x");

    int status;
    CHECK(wait(&status) > 0 && status == 0);
    OK(couloir_export_destroy(exported));
    const void *discarded = block.addr;
    OK(couloir_pool_suspend_discarding(pool, &discarded, 1));
    CHECK(gauge("card_physical", 0) == 0 && gauge("copied_to_host", 0) < MIB);
    OK(couloir_pool_destroy(pool));
}

int main(void) {
    int sockets[2];
    CHECK(!setenv("COULOIR_SIM_CARD", "card", 1) && !socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    /* Before any call, since the driver does not survive a fork. */
    int is_parent = fork() != 0;
    close(sockets[!is_parent]);
    (is_parent ? exporter : importer)(sockets[is_parent]);
    CHECK(gauge("violations", 0) == 0);
}
