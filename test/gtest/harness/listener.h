/* A server on rank 0 and its clients, connected by socket address over loopback. */
#ifndef LANEWAY_TEST_LISTENER_H
#define LANEWAY_TEST_LISTENER_H

#include "harness.h"

#include <arpa/inet.h>

namespace harness
{

/* The loopback address of the transport's family. */
struct Address {
    sockaddr_storage storage = {};

    Address(const Rank &rank, uint16_t port)
    {
        if (rank.job.transport.name == "tcp6") {
            auto *address = (sockaddr_in6 *)&storage;
            *address = {AF_INET6, htons(port), 0, in6addr_loopback, 0};
        } else {
            auto *address = (sockaddr_in *)&storage;
            *address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
        }
    }

    ucs_sock_addr_t view() const
    {
        bool is_ipv6 = storage.ss_family == AF_INET6;
        return {(const sockaddr *)&storage,
                socklen_t(is_ipv6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in))};
    }
};

/* The port lies at the same place in both families. */
inline uint16_t port_of(const sockaddr_storage &address)
{
    return ntohs(((const sockaddr_in *)&address)->sin_port);
}

inline bool is_loopback(const Rank &rank, const sockaddr_storage &address)
{
    Address expected(rank, port_of(address));
    return memcmp(&address, &expected.storage, expected.view().addrlen) == 0;
}

/* One end of a connection, with the errors that its handler was told. */
struct End {
    ucp_ep_h ep = nullptr;
    std::vector<ucs_status_t> errors;

    ucp_ep_params_t params(uint64_t fields)
    {
        ucp_ep_params_t params = {};
        params.field_mask =
            fields | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler.arg = this;
        params.err_handler.cb = [](void *arg, ucp_ep_h failed, ucs_status_t status) {
            EXPECT_EQ(failed, static_cast<End *>(arg)->ep);
            static_cast<End *>(arg)->errors.push_back(status);
        };
        return params;
    }

    void connect(Rank &rank, uint16_t port, unsigned flags = 0)
    {
        Address address(rank, port);
        ucp_ep_params_t client = params(UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS);
        client.sockaddr = address.view();
        client.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | flags;
        ASSERT_OK(ucp_ep_create(rank.worker, &client, &ep));
    }

    void accept(ucp_worker_h worker, ucp_conn_request_h request)
    {
        ucp_ep_params_t server = params(UCP_EP_PARAM_FIELD_CONN_REQUEST);
        server.conn_request = request;
        ASSERT_OK(ucp_ep_create(worker, &server, &ep));
    }

    ucs_status_t wait_for_error(Rank &rank, Where where = {})
    {
        rank.progress_until([&] { return !errors.empty(); }, where);
        return errors[0];
    }

    ucs_status_t close(Rank &rank, uint32_t flags = 0, Where where = {}) const
    {
        ucp_request_param_t param = with_flags(flags);
        return rank.wait(ucp_ep_close_nbx(ep, &param), where);
    }

    ucp_ep_attr_t socket_addresses() const
    {
        ucp_ep_attr_t attr = {};
        attr.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
        EXPECT_OK(ucp_ep_query(ep, &attr));
        return attr;
    }
};

/* Every rank makes one, and learns the port. Only rank 0 listens. */
struct Server {
    Rank &rank;
    ucp_listener_h listener = nullptr;
    uint16_t port = 0;
    size_t joined = 0;
    std::vector<ucp_conn_request_h> requests;
    std::vector<ucp_ep_h> accepted;

    explicit Server(Rank &rank, uint64_t handler = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER)
        : rank(rank)
    {
        if (rank.id == 0) {
            EXPECT_OK(listen(0, handler, &listener));
            ucp_listener_attr_t attr = {UCP_LISTENER_ATTR_FIELD_SOCKADDR, {}};
            EXPECT_OK(ucp_listener_query(listener, &attr));
            EXPECT_TRUE(is_loopback(rank, attr.sockaddr));
            port = port_of(attr.sockaddr);
        }
        port = rank.gather(port)[0];
    }

    ~Server()
    {
        stop();
    }

    /* Ends the test on this rank, while the endpoints' error handlers can still be called. */
    void finish()
    {
        rank.barrier();
        stop();
        rank.close();
        rank.take_output();
    }

    ucs_status_t listen(uint16_t on_port, uint64_t handler, ucp_listener_h *result)
    {
        Address address(rank, on_port);
        ucp_listener_params_t params = {};
        params.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | handler;
        params.sockaddr = address.view();
        params.conn_handler = {[](ucp_conn_request_h request, void *self) {
                                   static_cast<Server *>(self)->requests.push_back(request);
                               },
                               this};
        params.accept_handler = {
            [](ucp_ep_h ep, void *self) { static_cast<Server *>(self)->accepted.push_back(ep); },
            this};
        return ucp_listener_create(rank.worker, &params, result);
    }

    void stop()
    {
        if (listener != nullptr) {
            ucp_listener_destroy(listener);
            listener = nullptr;
        }
    }

    ucp_conn_request_h request(size_t index, Where where = {})
    {
        rank.progress_until([&] { return requests.size() > index; }, where);
        return requests[index];
    }

    void join(End &end, Where where = {})
    {
        if (rank.id == 0) {
            end.accept(rank.worker, request(joined++, where));
        } else {
            end.connect(rank, port);
        }
    }
};

} // namespace harness

#endif
