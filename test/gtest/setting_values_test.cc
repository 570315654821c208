// What the values of settings mean. test/tools/settings_test.py covers where they come from.
#include <ucs/config/settings.h>

#include <gtest/gtest.h>

#include <memory>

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
    EXPECT_EQ(with("TLS", "\\rc_verbs,tcp:aux,gdr_copy")->transports, unsigned{UCS_TL_VERBS});
    EXPECT_EQ(with("TLS", "^ud,knem,tcp")->transports, ~unsigned{UCS_TL_TCP});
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
    for (const char *text : {"", "9-8", "1-65536", "1-2-3", "-5", "5-", "a"}) {
        auto settings = std::make_unique<ucs_settings_t>();

        EXPECT_EQ(ucs_settings_set(settings.get(), "TCP_PORT_RANGE", text), UCS_ERR_INVALID_PARAM)
            << text;
    }
}

TEST(SettingValues, CountsTakeNoUnit)
{
    auto settings = with("MAX_RNDV_RAILS", "16");

    EXPECT_EQ(ucs_settings_set(settings.get(), "MAX_RNDV_RAILS", "8k"), UCS_ERR_INVALID_PARAM);
    EXPECT_EQ(ucs_settings_set(settings.get(), "MAX_RNDV_RAILS", "1.5"), UCS_ERR_INVALID_PARAM);
    EXPECT_EQ(settings->max_rndv_rails, 16U);
    EXPECT_EQ(with("RCACHE_MAX_REGIONS", "INF")->rcache_max_regions, UCS_SIZE_INF);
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
