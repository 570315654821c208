/* The UCP side of a rank: transports, set-up, waiting, and mapped memory. */
#include "harness.h"

#include <algorithm>
#include <sstream>

namespace harness
{

namespace
{

const std::vector<Transport> &known_transports()
{
    static const std::vector<Transport> list = {
        {"self", {{"UCX_TLS", "self"}}, "self"},
        {"shm", {{"UCX_TLS", "shm,self"}}, "shm", true},
        {"posix", {{"UCX_TLS", "posix,self"}}, "shm"},
        {"tcp4", {{"UCX_TLS", "tcp,self"}, {"UCX_TCP_AF_PRIO", "inet"}}, "tcp"},
        {"tcp6", {{"UCX_TLS", "tcp,self"}, {"UCX_TCP_AF_PRIO", "inet6"}}, "tcp"},
    };
    return list;
}

Transport transport_named(const std::string &name)
{
    for (const Transport &transport : known_transports()) {
        if (transport.name == name) {
            return transport;
        }
    }
    if (name == "encrypted") {
        return encrypted_tcp();
    }
    const char *devices = getenv("UCX_NET_DEVICES");
    bool is_verbs = name == "ib" || name.rfind("rc", 0) == 0 || name.rfind("ud", 0) == 0;
    return {
        name,
        {{"UCX_TLS", name + ",self"}, {"UCX_NET_DEVICES", devices != nullptr ? devices : "all"}},
        is_verbs ? "rc_verbs" : name};
}

/* Helpers that return a value cannot use ASSERT themselves. */
void require_ok(ucs_status_t status, const char *call)
{
    ASSERT_OK(status) << "from " << call;
}

void send_done(void *request, ucs_status_t status, void *user_data)
{
    auto *completion = static_cast<Completion *>(user_data);
    completion->calls++;
    completion->status = status;
    EXPECT_STATUS(ucp_request_check_status(request), status) << "inside the callback";
}

void tag_receive_done(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                      void *user_data)
{
    ASSERT_NE(info, nullptr);
    static_cast<Completion *>(user_data)->info = *info;
    send_done(request, status, user_data);
}

void data_receive_done(void *request, ucs_status_t status, size_t length, void *user_data)
{
    static_cast<Completion *>(user_data)->info.length = length;
    send_done(request, status, user_data);
}

} // namespace

testing::AssertionResult has_status(ucs_status_t actual, ucs_status_t expected)
{
    if (actual == expected) {
        return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "the status is \"" << ucs_status_string(actual)
                                       << "\", not \"" << ucs_status_string(expected) << "\"";
}

testing::AssertionResult contains(const std::string &text, const std::string &part)
{
    return testing::AssertionResult(text.find(part) != std::string::npos)
           << "looking for \"" << part << "\" in \"" << text << "\"";
}

std::string printed_by(const std::function<void(FILE *)> &print)
{
    char *data = nullptr;
    size_t size = 0;
    FILE *stream = open_memstream(&data, &size);
    print(stream);
    fclose(stream);
    std::string text(data, size);
    free(data);
    return text;
}

void PrintTo(const Transport &transport, std::ostream *stream)
{
    *stream << transport.name;
}

std::string transport_name(const testing::TestParamInfo<Transport> &info)
{
    return info.param.name;
}

std::vector<Transport> transports()
{
    const char *chosen = getenv("LANEWAY_TEST_TRANSPORTS");
    if (chosen == nullptr || *chosen == '\0') {
        return known_transports();
    }
    std::vector<Transport> list;
    std::istringstream names(chosen);
    for (std::string name; std::getline(names, name, ',');) {
        list.push_back(transport_named(name));
    }
    return list;
}

Transport encrypted_tcp()
{
    Transport transport = transport_named("tcp4");
    transport.name = "encrypted";
    transport.settings["UCX_ENCRYPT"] = "y";
    transport.settings["UCX_KEY"] = "a-key-for-the-listeners-of-the-tests";
    return transport;
}

std::vector<Transport> process_transports()
{
    std::vector<Transport> list;
    for (const Transport &transport : transports()) {
        if (transport.lane != "self") {
            list.push_back(transport);
        }
    }
    return list;
}

std::vector<Transport> transports_and_thresholds()
{
    std::vector<Transport> list;
    for (const Transport &transport : transports()) {
        list.push_back(transport);
        for (const char *threshold : {"1", "8k", "inf"}) {
            list.push_back(transport);
            list.back().name += std::string("_rndv_") + threshold;
            list.back().settings["UCX_RNDV_THRESH"] = threshold;
        }
    }
    return list;
}

TransportTest::TransportTest()
{
    job.transport = GetParam();
}

void TransportTest::run(const Body &body, Where where)
{
    if (job.transport.lane == "self") {
        job.ranks = 1;
    }
    harness::run(job, body, where);
}

void Rank::open()
{
    ucp_params_t params = job.context_params;
    params.field_mask |= UCP_PARAM_FIELD_FEATURES;
    params.features = job.features;
    ucp_config_t *config = nullptr;
    ASSERT_OK(ucp_config_read(nullptr, nullptr, &config));
    ucs_status_t status = ucp_init(&params, config, &context);
    ucp_config_release(config);
    ASSERT_OK(status) << "from ucp_init";
    ASSERT_OK(ucp_worker_create(context, &job.worker_params, &worker));
}

void Rank::exchange_addresses()
{
    ucp_worker_attr_t attr = {};
    attr.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
    ASSERT_OK(ucp_worker_query(worker, &attr));
    std::string mine((const char *)attr.address, attr.address_length);
    ucp_worker_release_address(worker, attr.address);
    addresses = gather(mine);
}

void Rank::connect()
{
    exchange_addresses();
    for (int other = 0; other < job.ranks; other++) {
        if (other != id || job.ranks == 1) {
            eps[other] = create_ep(addresses[other]);
        }
    }
}

ucp_ep_h Rank::create_ep(const std::string &address, ucp_worker_h on_worker) const
{
    ucp_ep_params_t params = job.ep_params;
    params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = (const ucp_address_t *)address.data();
    ucp_ep_h created = nullptr;
    require_ok(ucp_ep_create(on_worker != nullptr ? on_worker : worker, &params, &created),
               "ucp_ep_create");
    return created;
}

ucp_ep_h Rank::ep() const
{
    return eps[next];
}

void Rank::close_endpoints()
{
    /* The status is left to the tests of closing: here the peer may have been killed. */
    for (ucp_ep_h &each : eps) {
        if (each != nullptr) {
            wait(ucp_ep_close_nbx(each, &NO_PARAM));
            each = nullptr;
        }
    }
}

void Rank::close()
{
    if (worker != nullptr) {
        ucp_worker_destroy(worker);
    }
    if (context != nullptr) {
        ucp_cleanup(context);
    }
    worker = nullptr;
    context = nullptr;
    std::fill(eps.begin(), eps.end(), nullptr);
}

void Rank::progress_until(const std::function<bool()> &done, Where where) const
{
    note(where);
    while (!done()) {
        if (ucp_worker_progress(worker) == 0) {
            relax();
        }
    }
}

void Rank::settle(Where where)
{
    for (int round = 0; round < 3; round++) {
        barrier(where);
        double end = now() + 5e-4;
        progress_until([&] { return ucp_worker_progress(worker) == 0 && now() > end; }, where);
    }
    barrier(where);
}

ucs_status_t Rank::wait(ucs_status_ptr_t request, Where where) const
{
    if (!UCS_PTR_IS_PTR(request)) {
        return UCS_PTR_STATUS(request);
    }
    ucs_status_t status = UCS_INPROGRESS;
    progress_until([&] { return (status = ucp_request_check_status(request)) != UCS_INPROGRESS; },
                   where);
    ucp_request_free(request);
    return status;
}

void Rank::wait_all(std::vector<void *> &requests, Where where) const
{
    testing::ScopedTrace trace(where.file, where.line, "wait_all");
    for (size_t i = 0; i < requests.size(); i++) {
        EXPECT_OK(wait(requests[i], where)) << "request " << i;
    }
    requests.clear();
}

ucs_status_ptr_t Rank::send(const Buffer &buffer, ucp_tag_t tag,
                            const ucp_request_param_t &param) const
{
    return ucp_tag_send_nbx(ep(), buffer.data(), buffer.size(), tag, &param);
}

ucs_status_ptr_t Rank::receive(Buffer &buffer, ucp_tag_t tag,
                               const ucp_request_param_t &param) const
{
    return ucp_tag_recv_nbx(worker, buffer.data(), buffer.size(), tag, ALL_BITS, &param);
}

void Rank::flush(Where where) const
{
    testing::ScopedTrace trace(where.file, where.line, "flush");
    EXPECT_OK(wait(ucp_worker_flush_nbx(worker, &NO_PARAM), where));
}

ucp_tag_recv_info_t Rank::probe(ucp_tag_t tag, Where where) const
{
    ucp_tag_recv_info_t info = {};
    progress_until([&] { return ucp_tag_probe_nb(worker, tag, ALL_BITS, 0, &info) != nullptr; },
                   where);
    return info;
}

void Rank::expect_traffic(ucp_ep_h through, Where where) const
{
    testing::ScopedTrace trace(where.file, where.line, "expect_traffic");
    const ucp_tag_t tag = 0x7e57;
    std::vector<Buffer> out, in;
    std::vector<void *> requests;
    for (size_t size : protocol_sizes()) {
        out.push_back(Buffer::patterned(size, size));
        requests.push_back(receive(in.emplace_back(size), tag));
        requests.push_back(ucp_tag_send_nbx(through != nullptr ? through : ep(), out.back().data(),
                                            size, tag, &NO_PARAM));
    }
    wait_all(requests, where);
    for (const Buffer &buffer : in) {
        EXPECT_TRUE(buffer.holds(buffer.size()));
    }
}

ucp_request_param_t Completion::param(uint32_t flags)
{
    must_return_request_ = (flags & UCP_OP_ATTR_FLAG_NO_IMM_CMPL) != 0;
    ucp_request_param_t result;
    /* Clients leave garbage in the fields that the mask does not name. */
    memset(&result, 0xa5, sizeof(result));
    result.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | flags;
    result.user_data = this;
    return result;
}

ucp_request_param_t Completion::for_send(uint32_t flags)
{
    ucp_request_param_t result = param(flags);
    result.cb.send = send_done;
    return result;
}

ucp_request_param_t Completion::for_tag_receive(uint32_t flags)
{
    ucp_request_param_t result = param(flags | UCP_OP_ATTR_FIELD_RECV_INFO);
    result.cb.recv = tag_receive_done;
    result.recv_info.tag_info = &info;
    return result;
}

ucp_request_param_t Completion::for_data_receive(uint32_t flags)
{
    ucp_request_param_t result = param(flags | UCP_OP_ATTR_FIELD_RECV_INFO);
    result.cb.recv_am = data_receive_done;
    result.recv_info.length = &info.length;
    return result;
}

void Completion::posted(ucs_status_ptr_t result)
{
    if (must_return_request_) {
        EXPECT_NE(result, nullptr) << "immediate completion was denied";
    } else {
        EXPECT_EQ(calls, 0) << "the callback ran inside the call that posted the operation";
    }
    if (UCS_PTR_IS_PTR(result)) {
        request = result;
    } else {
        status = UCS_PTR_STATUS(result);
    }
}

ucs_status_t Completion::wait(Rank &rank, Where where)
{
    testing::ScopedTrace trace(where.file, where.line, "wait");
    if (request == nullptr) {
        EXPECT_EQ(calls, 0) << "a callback ran although no request was returned";
        return status;
    }
    rank.progress_until([&] { return calls > 0; }, where);
    EXPECT_EQ(calls, 1);
    EXPECT_STATUS(ucp_request_check_status(request), status);
    ucp_request_free(request);
    request = nullptr;
    return status;
}

void set_am_handler(ucp_worker_h worker, unsigned id, ucp_am_recv_callback_t handler, void *arg,
                    uint32_t flags)
{
    ucp_am_handler_param_t param = {};
    param.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
    param.id = id;
    param.flags = flags;
    param.cb = handler;
    param.arg = arg;
    ASSERT_OK(ucp_worker_set_am_recv_handler(worker, &param));
}

ucp_request_param_t with_flags(uint32_t flags, ucp_request_param_t param)
{
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    param.flags = flags;
    return param;
}

ucp_request_param_t with_datatype(ucp_datatype_t datatype, ucp_request_param_t param)
{
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    param.datatype = datatype;
    return param;
}

std::string transports_of(ucp_ep_h ep)
{
    ucp_transport_entry_t entries[16] = {};
    ucp_ep_attr_t attr = {};
    attr.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS;
    attr.transports = {entries, std::size(entries), sizeof(entries[0])};
    require_ok(ucp_ep_query(ep, &attr), "ucp_ep_query");
    std::string names;
    for (unsigned i = 0; i < attr.transports.num_entries; i++) {
        EXPECT_STRNE(entries[i].device_name, nullptr);
        names += std::string(entries[i].transport_name) + " ";
    }
    return names;
}

ucp_mem_map_params_t map_params(void *address, size_t size, unsigned flags)
{
    ucp_mem_map_params_t params;
    memset(&params, 0xa5, sizeof(params));
    params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                        UCP_MEM_MAP_PARAM_FIELD_FLAGS;
    params.address = address;
    params.length = size;
    params.flags = flags | (address == nullptr ? UCP_MEM_MAP_ALLOCATE : 0);
    return params;
}

Window::Window(Rank &rank, Memory kind, size_t size) : rank_(rank)
{
    if (kind == Memory::heap) {
        heap_.resize(size / sizeof(uint64_t) + 1);
    }
    share(map_params(kind == Memory::heap ? heap_.data() : nullptr, size));
    if (size > 0) {
        memset(local, 0, size);
    }
    rank.barrier();
}

Window::Window(Rank &rank, const ucp_mem_map_params_t &params) : rank_(rank)
{
    share(params);
}

void Window::share(const ucp_mem_map_params_t &params)
{
    ASSERT_OK(ucp_mem_map(rank_.context, &params, &memh));
    ucp_mem_attr_t attr = {};
    attr.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
    ASSERT_OK(ucp_mem_query(memh, &attr));
    local = static_cast<uint8_t *>(attr.address);

    void *packed = nullptr;
    size_t packed_size = 0;
    ASSERT_OK(ucp_rkey_pack(rank_.context, memh, &packed, &packed_size));
    packed_keys = rank_.gather(std::string((const char *)packed, packed_size));
    ucp_rkey_buffer_release(packed);

    bases = rank_.gather((uintptr_t)local);
    remote = bases[rank_.next];
    ASSERT_OK(ucp_ep_rkey_unpack(rank_.ep(), packed_keys[rank_.next].data(), &rkey));
}

Window::~Window()
{
    /* The status is ignored because the peer may have been killed. */
    rank_.wait(ucp_worker_flush_nbx(rank_.worker, &NO_PARAM));
    if (rkey != nullptr) {
        ucp_rkey_destroy(rkey);
    }
    rank_.barrier();
    if (memh != nullptr) {
        EXPECT_OK(ucp_mem_unmap(rank_.context, memh));
    }
}

} // namespace harness
