/* The few UCX calls that the example needs. Its parameter structs change between releases, so C fills them in.
 * Each function that returns an int returns a ucs_status_t. */
#include <stdlib.h>
#include <ucp/api/ucp.h>

#define TRY(call)                            \
    do {                                     \
        ucs_status_t status_ = (call);       \
        if (status_ != UCS_OK) return status_; \
    } while (0)

struct link {
    ucp_context_h context;
    ucp_worker_h worker;
};

/* Opens a worker that uses TCP on the loopback device and nothing else, and gives its address. */
int link_open(struct link *link, void **address, size_t *address_len) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    ucp_worker_params_t worker = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_config_t *config;
    TRY(ucp_config_read(NULL, NULL, &config));
    ucs_status_t status = ucp_config_modify(config, "TLS", "tcp,self");
    if (status == UCS_OK) status = ucp_config_modify(config, "NET_DEVICES", "lo");
    if (status == UCS_OK) status = ucp_init(&params, config, &link->context);
    ucp_config_release(config);
    TRY(status);
    TRY(ucp_worker_create(link->context, &worker, &link->worker));
    return ucp_worker_get_address(link->worker, (ucp_address_t **)address, address_len);
}

/* Registers memory, and gives the key that a peer needs for it. */
int link_register(const struct link *link, uint64_t addr, size_t len, ucp_mem_h *memory, void **key, size_t *key_len) {
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   .address = (void *)(uintptr_t)addr,
                                   .length = len};
    TRY(ucp_mem_map(link->context, &params, memory));
    ucs_status_t status = ucp_rkey_pack(link->context, *memory, key, key_len);
    if (status != UCS_OK) ucp_mem_unmap(link->context, *memory);
    return status;
}

static ucs_status_t complete(const struct link *link, ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) ucp_worker_progress(link->worker);
    ucp_request_free(request);
    return status;
}

/* Reads or writes a peer's memory, and returns when that is complete at both ends. */
int link_transfer(const struct link *link, const void *address, const void *key, uint64_t remote, void *bytes,
                  size_t len, int write) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    ucp_request_param_t plain = {.op_attr_mask = 0};
    ucp_ep_h peer;
    ucp_rkey_h unpacked;
    TRY(ucp_ep_create(link->worker, &params, &peer));
    ucs_status_t status = ucp_ep_rkey_unpack(peer, key, &unpacked);
    if (status == UCS_OK) {
        status = complete(link, write ? ucp_put_nbx(peer, bytes, len, remote, unpacked, &plain)
                                      : ucp_get_nbx(peer, bytes, len, remote, unpacked, &plain));
        if (status == UCS_OK) status = complete(link, ucp_ep_flush_nbx(peer, &plain));
        ucp_rkey_destroy(unpacked);
    }
    ucs_status_t closed = complete(link, ucp_ep_close_nbx(peer, &plain));
    return status == UCS_OK ? closed : status;
}
