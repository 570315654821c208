// What the values of settings mean. test/tools/settings_test.py covers where they come from.
#include <ucs/config/settings.h>

#include <gtest/gtest.h>

#include <memory>
#include <sys/socket.h>

namespace
{

std::unique_ptr<ucs_settings_t> with(const char *name, const char *value)
{
    auto settings = std::make_unique<ucs_settings_t>();

    EXPECT_EQ(ucs_settings_set(settings.get(), name, value), UCS_OK) << name << "=" << value;
    return settings;
}

TEST(SettingValues, SpellingsOfASizeAgree)
{
    for (const char *text : {"8192", "8k", "8K", "8kb", "8 KiB", " \"8k\" ", "0.0078125M"}) {
        auto settings = with("RNDV_THRESH", text);

        EXPECT_EQ(settings->rndv_thresh, 8192U) << text;
        EXPECT_EQ(settings->rndv_thresh_network, 8192U) << text;
    }
}

TEST(SettingValues, ThresholdsWithinAndBetweenHosts)
{
    const struct {
        const char *text;
        size_t intra, inter;
    } cases[] = {{"intra:1k,inter:inf", 1024, UCS_SIZE_INF},
                 {"INTER: 2k , 4k", 4096, 2048},
                 {"inter:0", UCS_SIZE_AUTO, 0}};

    for (const auto &expected : cases) {
        auto settings = with("RNDV_THRESH", expected.text);

        EXPECT_EQ(settings->rndv_thresh, expected.intra) << expected.text;
        EXPECT_EQ(settings->rndv_thresh_network, expected.inter) << expected.text;
    }
}

TEST(SettingValues, TransportsOfUcxHaveStandIns)
{
    EXPECT_EQ(with("TLS", "DC_X, Self")->transports, unsigned{UCS_TL_VERBS | UCS_TL_SELF});
    EXPECT_EQ(with("TLS", "xpmem")->transports, unsigned{UCS_TL_SHM});
    EXPECT_EQ(with("TLS", "\\rc_verbs,tcp:aux,gdr_copy")->transports, unsigned{UCS_TL_RC});
    EXPECT_EQ(with("TLS", "^dc,knem,tcp")->transports, ~unsigned{UCS_TL_TCP});
}

TEST(SettingValues, TransportsChooseConnectionsOrDatagrams)
{
    for (const char *name : {"ud", "ud_v", "ud_verbs", "UD_X", "ud_mlx5", "ud,rc:aux"}) {
        EXPECT_EQ(with("TLS", name)->transports, unsigned{UCS_TL_UD}) << name;
    }
    for (const char *name : {"rc", "rc_x", "rc,ud:aux"}) {
        EXPECT_EQ(with("TLS", name)->transports, unsigned{UCS_TL_RC}) << name;
    }
    for (const char *name : {"ib", "rc_x,ud_x"}) {
        EXPECT_EQ(with("TLS", name)->transports, unsigned{UCS_TL_RC | UCS_TL_UD}) << name;
    }
    EXPECT_EQ(with("TLS", "^ud")->transports & UCS_TL_VERBS, unsigned{UCS_TL_RC});
    EXPECT_EQ(with("TLS", "^ib")->transports & UCS_TL_VERBS, 0U);
}

TEST(SettingValues, ProtoInfoTakesTheWordsOfUcx)
{
    EXPECT_TRUE(with("PROTO_INFO", "used")->proto_info);
    EXPECT_TRUE(with("PROTO_INFO", "*tag*")->proto_info);
    EXPECT_FALSE(with("PROTO_INFO", "AUTO")->proto_info);
}

TEST(SettingValues, PortRanges)
{
    const struct {
        const char *text;
        unsigned first, last;
    } cases[] = {{"0", 0, 0}, {"7000", 7000, 7000}, {"7000 - 65535", 7000, 65535}};

    for (const auto &expected : cases) {
        auto settings = with("TCP_PORT_RANGE", expected.text);

        EXPECT_EQ(settings->tcp_ports[0], expected.first) << expected.text;
        EXPECT_EQ(settings->tcp_ports[1], expected.last) << expected.text;
    }
    for (const char *text : {"", "9-8", "-5", "5-", "a"}) {
        auto settings = std::make_unique<ucs_settings_t>();

        EXPECT_EQ(ucs_settings_set(settings.get(), "TCP_PORT_RANGE", text), UCS_ERR_INVALID_PARAM)
            << text;
    }
}

TEST(SettingValues, CountsTakeNoUnit)
{
    auto settings = with("MAX_RNDV_RAILS", "16");

    EXPECT_EQ(ucs_settings_set(settings.get(), "MAX_RNDV_RAILS", "k"), UCS_ERR_INVALID_PARAM);
    EXPECT_EQ(settings->max_rndv_rails, 16U);
    EXPECT_EQ(with("MAX_RNDV_RAILS", "8k")->max_rndv_rails, 8U);
    EXPECT_EQ(with("MAX_RNDV_RAILS", "1.5")->max_rndv_rails, 1U);
    EXPECT_EQ(with("RCACHE_MAX_REGIONS", "INF")->rcache_max_regions, UCS_SIZE_INF);
}

TEST(SettingValues, SpellingsOfUcx)
{
    for (const char *text : {"1e6us", "1000msec", "+1", ".1e1s", "1000000.00us", "0x1p0s"}) {
        EXPECT_EQ(with("RC_TIMEOUT", text)->rc_timeout_ns, 1000000000U) << text;
    }
    EXPECT_EQ(with("RC_TIMEOUT", "infus")->rc_timeout_ns, UCS_TIME_INF);
    EXPECT_EQ(with("RNDV_THRESH", "-1")->rndv_thresh, UCS_SIZE_INF);
    for (const char *text : {"-1", "auto"}) {
        EXPECT_EQ(with("RCACHE_MAX_REGIONS", text)->rcache_max_regions, UCS_SIZE_INF) << text;
        EXPECT_EQ(with("RCACHE_MAX_SIZE", text)->rcache_max_size, UCS_SIZE_INF) << text;
    }
    EXPECT_TRUE(with("RCACHE_ENABLE", "maybe")->rcache_enable);
    EXPECT_EQ(with("TCP_AF_PRIO", "inet6,inet6,inet")->tcp_families[1], AF_INET);
    EXPECT_EQ(with("TLS", "dc_verbs")->transports, unsigned{UCS_TL_VERBS});
    EXPECT_STREQ(with("LOG_FILE", "file:log.%p")->log_file, "log.%p");
}

TEST(SettingValues, NearestValueStandsIn)
{
    const struct {
        const char *name, *given, *taken;
    } cases[] = {
        {"RC_RETRY_COUNT", "16", "7"},
        {"RC_RETRY_COUNT", "inf", "7"},
        {"RC_RETRY_COUNT", "5x", "5"},
        {"IB_SL", "16", "15"},
        {"IB_TRAFFIC_CLASS", "4294967296", "255"},
        {"IB_GID_INDEX", "-1", "auto"},
        {"IB_RX_QUEUE_LEN", "99999999999999999999", "inf"},
        {"RC_TIMEOUT", "1e30s", "inf"},
        {"RCACHE_MAX_SIZE", "20000000t", "inf"},
        {"RNDV_THRESH", "1k,inter:4k,2k", "inter:4k,2k"},
        {"TCP_PORT_RANGE", "1-65536", "1-65535"},
        {"TCP_PORT_RANGE", "1-2-3", "1-2"},
        {"TCP_AF_PRIO", "unix,inet6", "inet6"},
        {"LOG_LEVEL", "warning", "warn"},
        {"LOG_LEVEL", "ERR", "error"},
        {"TLS", "^gdr_copy,^cuda_ipc", "^gdr_copy,cuda_ipc"},
        {"TLS", "tcp,^sm,pigeon", "tcp"},
        {"TLS", "^pigeon", "all"},
        {"TLS", "^all", "all"},
        {"NET_DEVICES", "^docker0,^virbr0", "^docker0,virbr0"},
        {"NET_DEVICES", "eth0;eth1", "eth0,eth1"},
    };

    for (const auto &each : cases) {
        auto repaired = with(each.name, each.given), clean = with(each.name, each.taken);

        EXPECT_STREQ(ucs_settings_text(repaired.get(), each.name), each.taken);
        EXPECT_EQ(memcmp(repaired.get(), clean.get(), offsetof(ucs_settings_t, text)), 0)
            << each.name << "=" << each.given;
    }
}

TEST(SettingValues, WhatUcxRefusesIsRefused)
{
    const char *const cases[][2] = {
        {"RNDV_THRESH", ""},
        {"RNDV_THRESH", "0x10"},
        {"RNDV_THRESH", "host:1k"},
        {"RNDV_THRESH", "8,x"},
        {"RC_TIMEOUT", "1h"},
        {"RC_TIMEOUT", "5x10"},
        {"RC_RETRY_COUNT", "x"},
        {"IB_PKEY", "ffff"},
        {"IB_PATH_MTU", "8192"},
        {"RCACHE_ENABLE", "2"},
        {"TLS", "^"},
        {"TLS", "tcp;sm"},
    };

    for (const auto &each : cases) {
        auto settings = std::make_unique<ucs_settings_t>();

        EXPECT_EQ(ucs_settings_set(settings.get(), each[0], each[1]), UCS_ERR_INVALID_PARAM)
            << each[0] << "=" << each[1];
    }
}

TEST(SettingValues, OtherNamesOfUcx)
{
    EXPECT_EQ(with("MAX_RNDV_LANES", "3")->max_rndv_rails, 3U);
    EXPECT_EQ(with("RC_MLX5_SL", "3")->ib_service_level, 3U);
    EXPECT_EQ(with("DC_RETRY_COUNT", "3")->rc_retry_count, 3U);
    EXPECT_EQ(with("IB_RCACHE_MAX_SIZE", "3")->rcache_max_size, 3U);
    EXPECT_EQ(with("CUDA_IPC_CACHE_MAX_REGIONS", "3")->gpu_ipc_cache_max_regions, 3U);
    EXPECT_EQ(with("GID_INDEX", "3")->ib_gid_index, 3U);
    EXPECT_EQ(with("PORT_RANGE", "3-4")->tcp_ports[1], 4U);
    EXPECT_EQ(with("AF_PRIO", "inet6")->tcp_families[0], AF_INET6);
    EXPECT_EQ(with("*_RETRY_COUNT", "3")->rc_retry_count, 3U);
    /* UD's timeout is that of a whole peer, and not of one packet. */
    EXPECT_EQ(with("UD_TIMEOUT", "30s")->rc_timeout_ns, 0U);
}

TEST(SettingValues, ListsOfDevices)
{
    EXPECT_TRUE(ucs_list_setting_allows("eth0, mlx5_[2-11]:1", "mlx5_10:1"));
    EXPECT_FALSE(ucs_list_setting_allows("mlx5_[2-11]:1", "mlx5_1:1"));
    EXPECT_FALSE(ucs_list_setting_allows("mlx5_[2-11]:1", "mlx5_2:2"));
    EXPECT_FALSE(ucs_list_setting_allows("^eth[0-1]", "eth1"));
    EXPECT_TRUE(ucs_list_setting_allows("^eth[0-1]", "eth"));
    EXPECT_FALSE(ucs_list_setting_allows(with("NET_DEVICES", "")->net_devices, "eth0"));
}

} // namespace
