/* The library, its contexts and their workers. */
#include "harness/harness.h"

#include <sstream>

using namespace harness;

namespace
{

ucp_params_t params_with(uint64_t features)
{
    ucp_params_t params;
    memset(&params, 0xa5, sizeof(params));
    params.field_mask = UCP_PARAM_FIELD_FEATURES;
    params.features = features;
    return params;
}

TEST(Library, ReportsItsVersionAndThreadLevel)
{
    run_alone({}, [](Rank &) {
        unsigned major = 0, minor = 0, release = 0;
        ucp_get_version(&major, &minor, &release);
        EXPECT_EQ(major, 1U);
        EXPECT_EQ(minor, 22U);
        EXPECT_EQ(ucp_get_version_string(), "1.22." + std::to_string(release));
        ucp_lib_attr_t attr = {UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL, UCS_THREAD_MODE_SINGLE};
        EXPECT_OK(ucp_lib_query(&attr));
        EXPECT_EQ(attr.max_thread_level, UCS_THREAD_MODE_MULTI);
    });
}

TEST(Context, QueryReportsWhatWasAskedFor)
{
    run_alone({}, [](Rank &rank) {
        ucp_params_t params = params_with(UCP_FEATURE_TAG);
        params.field_mask |= UCP_PARAM_FIELD_NAME | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
        params.name = "100%s mine";
        params.mt_workers_shared = 1;
        ASSERT_OK(ucp_init(&params, nullptr, &rank.context));
        ucp_context_attr_t attr = {};
        attr.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE | UCP_ATTR_FIELD_THREAD_MODE |
                          UCP_ATTR_FIELD_MEMORY_TYPES | UCP_ATTR_FIELD_NAME;
        ASSERT_OK(ucp_context_query(rank.context, &attr));
        EXPECT_STREQ(attr.name, "100%s mine");
        EXPECT_EQ(attr.thread_mode, UCS_THREAD_MODE_MULTI);
        EXPECT_NE(attr.memory_types & UCS_BIT(UCS_MEMORY_TYPE_HOST), 0U);
        /* Open MPI puts a block of this size on the stack for each blocking call. */
        EXPECT_EQ(attr.request_size % 16, 0U);
        EXPECT_LE(attr.request_size, 512U);
    });
}

/* Debian's clients were built against the shorter structures of UCX 1.13. */
TEST(Context, TouchesNothingPastTheFieldsInTheMask)
{
    run_alone({}, [](Rank &rank) {
        std::vector<uint64_t> params = {UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG};
        ASSERT_OK(ucp_init_version(1, 13, (ucp_params_t *)params.data(), nullptr, &rank.context));
        std::vector<uint64_t> worker_params = {0};
        ASSERT_OK(ucp_worker_create(rank.context, (ucp_worker_params_t *)worker_params.data(),
                                    &rank.worker));

        std::vector<uint64_t> attr(64, 77);
        attr[0] = UCP_ATTR_FIELD_REQUEST_SIZE;
        EXPECT_OK(ucp_context_query(rank.context, (ucp_context_attr_t *)attr.data()));
        attr[0] = UCP_WORKER_ATTR_FIELD_THREAD_MODE;
        EXPECT_OK(ucp_worker_query(rank.worker, (ucp_worker_attr_t *)attr.data()));
        EXPECT_EQ(std::vector(attr.begin() + 2, attr.end()), std::vector<uint64_t>(62, 77));
        EXPECT_EQ(rank.take_output(), "");
    });
}

/* Open MPI parses these lines to decide whether to use the library. */
TEST(Context, PrintInfoListsResourcesAsOpenMpiReadsThem)
{
    run_alone({{"UCX_TLS", "shm,tcp,self"}}, [](Rank &rank) {
        rank.open();
        std::string resources;
        std::istringstream info(
            printed_by([&](FILE *to) { ucp_context_print_info(rank.context, to); }));
        for (std::string line; std::getline(info, line);) {
            char transport[64];
            char device[64];
            if (sscanf(line.c_str(), "# resource %*d : md %*d dev %*d flags -- %63[^/ ]/%63[^/ ]",
                       transport, device) == 2) {
                EXPECT_LT(line.size(), 127U);
                resources += std::string(transport) + "/" + device + " ";
            }
        }
        EXPECT_TRUE(contains(resources, "tcp/lo "));
        EXPECT_TRUE(contains(resources, "self/"));
    });
}

TEST(Context, TheDeviceFeatureIsAccepted)
{
    run_alone({}, [](Rank &rank) {
        ucp_context_h context = nullptr;
        ucp_params_t params = params_with(UCP_FEATURE_RMA | UCP_FEATURE_DEVICE);
        ASSERT_OK(ucp_init(&params, nullptr, &context));
        EXPECT_EQ(rank.take_output(), "");
        ucp_cleanup(context);
    });
}

TEST(Context, BadParametersAreRefused)
{
    run_alone({}, [](Rank &rank) {
        ucp_context_h context = nullptr;
        ucp_params_t params = params_with(UCP_FEATURE_DEVICE << 1);
        EXPECT_STATUS(ucp_init(&params, nullptr, &context), UCS_ERR_INVALID_PARAM);
        params.field_mask = 0;
        EXPECT_STATUS(ucp_init(&params, nullptr, &context), UCS_ERR_INVALID_PARAM);

        rank.open();
        ucp_worker_h worker = nullptr;
        ucp_worker_params_t worker_params = {};
        worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
        worker_params.thread_mode = UCS_THREAD_MODE_LAST;
        EXPECT_STATUS(ucp_worker_create(rank.context, &worker_params, &worker),
                      UCS_ERR_INVALID_PARAM);
        worker_params.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT;
        worker_params.am_alignment = 24;
        EXPECT_STATUS(ucp_worker_create(rank.context, &worker_params, &worker),
                      UCS_ERR_INVALID_PARAM);
        rank.take_output();
    });
}

TEST(Worker, QueryAndPrintDescribeIt)
{
    Job job;
    job.ranks = 1;
    job.settings["UCX_TLS"] = "tcp,self";
    memset(&job.worker_params, 0xa5, sizeof(job.worker_params));
    /* Open MPI sets a bit in flags that it never initialised. */
    job.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_NAME | UCP_WORKER_PARAM_FIELD_FLAGS;
    job.worker_params.name = "%n labourer";
    run(job, [](Rank &rank) {
        ucp_worker_attr_t attr = {};
        attr.field_mask = UCP_WORKER_ATTR_FIELD_NAME | UCP_WORKER_ATTR_FIELD_THREAD_MODE;
        attr.thread_mode = UCS_THREAD_MODE_MULTI;
        ASSERT_OK(ucp_worker_query(rank.worker, &attr));
        EXPECT_STREQ(attr.name, "%n labourer");
        EXPECT_EQ(attr.thread_mode, UCS_THREAD_MODE_SINGLE);
        std::string info = printed_by([&](FILE *to) { ucp_worker_print_info(rank.worker, to); });
        EXPECT_TRUE(contains(info, "%n labourer"));
        EXPECT_EQ(rank.take_output(), "");
    });
}

TEST(Worker, FeaturesThatWereNotRequestedGiveErrors)
{
    using Call = std::function<ucs_status_t(Rank &, Window &)>;
    static uint64_t word = 1;
    static size_t length = 0;
    const std::vector<std::pair<uint64_t, Call>> calls = {
        {UCP_FEATURE_TAG,
         [](Rank &r, Window &) {
             return r.wait(ucp_tag_send_nbx(r.ep(), &word, 8, 1, &NO_PARAM));
         }},
        {UCP_FEATURE_TAG,
         [](Rank &r, Window &) {
             return r.wait(ucp_tag_send_sync_nbx(r.ep(), &word, 8, 1, &NO_PARAM));
         }},
        {UCP_FEATURE_TAG,
         [](Rank &r, Window &) {
             return r.wait(ucp_tag_recv_nbx(r.worker, &word, 8, 1, 0, &NO_PARAM));
         }},
        {UCP_FEATURE_AM,
         [](Rank &r, Window &) {
             return r.wait(ucp_am_send_nbx(r.ep(), 0, nullptr, 0, &word, 8, &NO_PARAM));
         }},
        {UCP_FEATURE_AM,
         [](Rank &r, Window &) {
             return ucp_worker_set_am_handler(r.worker, 0, nullptr, nullptr, UCP_AM_FLAG_WHOLE_MSG);
         }},
        {UCP_FEATURE_STREAM,
         [](Rank &r, Window &) {
             return r.wait(ucp_stream_send_nbx(r.ep(), &word, 8, &NO_PARAM));
         }},
        {UCP_FEATURE_STREAM,
         [](Rank &r, Window &) {
             return r.wait(ucp_stream_recv_nbx(r.ep(), &word, 8, &length, &NO_PARAM));
         }},
        {UCP_FEATURE_RMA,
         [](Rank &r, Window &w) { return ucp_put(r.ep(), &word, 8, w.remote, w.rkey); }},
        {UCP_FEATURE_RMA,
         [](Rank &r, Window &w) { return ucp_get(r.ep(), &word, 8, w.remote, w.rkey); }},
        {UCP_FEATURE_AMO32,
         [](Rank &r, Window &w) { return ucp_atomic_add32(r.ep(), 1, w.remote, w.rkey); }},
        {UCP_FEATURE_AMO64,
         [](Rank &r, Window &w) { return ucp_atomic_add64(r.ep(), 1, w.remote, w.rkey); }},
        {UCP_FEATURE_WAKEUP, [](Rank &r, Window &) { return ucp_worker_arm(r.worker); }},
        {UCP_FEATURE_WAKEUP, [](Rank &r, Window &) { return ucp_worker_wait(r.worker); }},
        {UCP_FEATURE_WAKEUP, [](Rank &r, Window &) { return ucp_worker_signal(r.worker); }},
    };
    for (size_t i = 0; i < calls.size(); i++) {
        SCOPED_TRACE("call " + std::to_string(i));
        Job job;
        job.ranks = 1;
        job.features &= ~calls[i].first;
        run(job, [&](Rank &rank) {
            Window window(rank, Memory::allocated, 8);
            EXPECT_STATUS(calls[i].second(rank, window), UCS_ERR_INVALID_PARAM);
            EXPECT_TRUE(contains(rank.take_output(), "UCP_FEATURE_"));
        });
    }
}

TEST(Worker, BadOperationsGiveErrorsAndHarmNothing)
{
    Job job;
    job.ranks = 1;
    run(job, [](Rank &rank) {
        char data[8] = {};
        ucp_ep_h ep = rank.ep();
        auto refused = [&](void *result) {
            return UCS_PTR_IS_ERR(result) && !rank.take_output().empty();
        };
        for (ucp_datatype_t type : {UCP_DATATYPE_STRIDED, UCP_DATATYPE_SGL}) {
            ucp_request_param_t param = with_datatype(type);
            size_t length = 0;
            EXPECT_TRUE(refused(ucp_tag_send_nbx(ep, data, 1, 1, &param)));
            EXPECT_TRUE(refused(ucp_tag_recv_nbx(rank.worker, data, 1, 1, 0, &param)));
            EXPECT_TRUE(refused(ucp_am_send_nbx(ep, 0, nullptr, 0, data, 1, &param)));
            EXPECT_TRUE(refused(ucp_stream_send_nbx(ep, data, 1, &param)));
            EXPECT_TRUE(refused(ucp_stream_recv_nbx(ep, data, 1, &length, &param)));
        }
        ucp_request_param_t param = with_datatype(ucp_dt_make_contig(size_t{1} << 40));
        EXPECT_TRUE(refused(ucp_tag_send_nbx(ep, data, size_t{1} << 24, 1, &param)))
            << "the length overflows";
        param = with_flags(UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV);
        EXPECT_TRUE(refused(ucp_am_send_nbx(ep, 0, nullptr, 0, data, 8, &param)));
        EXPECT_TRUE(refused(ucp_am_send_nbx(ep, UINT16_MAX + 1, nullptr, 0, data, 8, &NO_PARAM)));

        ucp_am_handler_param_t handler = {};
        EXPECT_STATUS(ucp_worker_set_am_recv_handler(rank.worker, &handler), UCS_ERR_INVALID_PARAM);
        handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB;
        handler.id = UINT16_MAX + 1;
        EXPECT_STATUS(ucp_worker_set_am_recv_handler(rank.worker, &handler), UCS_ERR_INVALID_PARAM);

        std::string noise(2 * KiB, 'x');
        ucp_rkey_h rkey = nullptr;
        EXPECT_NE(ucp_ep_rkey_unpack(ep, noise.data(), &rkey), UCS_OK);
        rank.take_output();
        rank.expect_traffic();
    });
}

TEST(RequestSize, WorksUpToItsStatedLimit)
{
    Job job;
    job.ranks = 1;
    job.context_params.field_mask = UCP_PARAM_FIELD_REQUEST_SIZE;
    job.context_params.request_size = MiB;
    run(job, [](Rank &rank) {
        Buffer in(8), out = Buffer::patterned(8, 1);
        void *receive = rank.receive(in, 1);
        fill_pattern(receive, MiB, 2);
        EXPECT_OK(rank.wait(rank.send(out, 1)));
        rank.progress_until([&] { return ucp_request_check_status(receive) != UCS_INPROGRESS; });
        EXPECT_TRUE(has_pattern(receive, MiB, 2));
        EXPECT_OK(rank.wait(receive));

        ucp_params_t params = rank.job.context_params;
        ucp_context_h context = nullptr;
        params.field_mask |= UCP_PARAM_FIELD_FEATURES;
        params.features = UCP_FEATURE_TAG;
        params.request_size++;
        EXPECT_STATUS(ucp_init(&params, nullptr, &context), UCS_ERR_INVALID_PARAM);
        EXPECT_TRUE(contains(rank.take_output(), "at most 1048576"));
    });
}

} // namespace
