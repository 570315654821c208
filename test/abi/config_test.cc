// The parser that UCC uses for its tables of settings.
#include <compat/config.h>
#include <harness/harness.h>

#include <climits>
#include <random>

using namespace harness;

namespace
{

constexpr ucs_config_parser_t plain(ucs_config_read_t *read, ucs_config_write_t *write,
                                    ucs_config_clone_t *clone, const void *arg = "help",
                                    ucs_config_help_t *help = ucs_config_help_generic,
                                    ucs_config_release_t *release = ucs_config_release_nop)
{
    return {read, write, clone, release, help, ucs_config_doc_nop, arg};
}

const char *const COLOURS[] = {"red", "green", "blue", nullptr};
const auto UINT = plain(ucs_config_sscanf_uint, ucs_config_sprintf_uint, ucs_config_clone_uint);
const auto SIZE =
    plain(ucs_config_sscanf_memunits, ucs_config_sprintf_memunits, ucs_config_clone_ulong);
const auto STRING =
    plain(ucs_config_sscanf_string, ucs_config_sprintf_string, ucs_config_clone_string, "string",
          ucs_config_help_generic, ucs_config_release_string);
const auto LEVEL = plain(ucs_config_sscanf_enum, ucs_config_sprintf_enum, ucs_config_clone_log_comp,
                         ucs_log_level_names, ucs_config_help_enum);
const auto ALLOW_LIST =
    plain(ucs_config_sscanf_allow_list, ucs_config_sprintf_allow_list, ucs_config_clone_allow_list,
          &ucs_config_array_string, ucs_config_help_allow_list, ucs_config_release_allow_list);

struct Base {
    ucs_log_component_config_t log;
    char *tune;
};

struct Options {
    unsigned polls;
    Base base;
    size_t buffer;
    ucs_config_allow_list_t lanes;
};

const ucs_config_field_t BASE[] = {{"LOG_LEVEL", "warn", "How much", offsetof(Base, log), LEVEL},
                                   {"TUNE", "", "", offsetof(Base, tune), STRING},
                                   {}};
const ucs_config_field_t TABLE[] = {
    {"POLLS", "10", "One line\nAnd another", offsetof(Options, polls), UINT},
    {"OLD_POLLS", nullptr, "", offsetof(Options, polls), UINT},
    {"", "TUNE=fast", nullptr, offsetof(Options, base),
     plain(ucs_config_sscanf_table, nullptr, ucs_config_clone_table, BASE, ucs_config_help_table,
           ucs_config_release_table)},
    {"BUFFER", "64k", "", offsetof(Options, buffer), SIZE},
    {"LANES", "all", "", offsetof(Options, lanes), ALLOW_LIST},
    {}};
const ucs_config_table_entry_t ENTRY = {"test", "TL_", TABLE};

std::string printed(const Options &options, unsigned flags = 0, const char *filter = nullptr)
{
    return printed_by([&](FILE *to) {
        ucs_config_parser_print_opts(to, "Title", &options, TABLE, "TL_", "T_",
                                     ucs_config_print_flags_t(flags | UCS_CONFIG_PRINT_CONFIG),
                                     filter);
    });
}

/* The settings that some variables give, or the error. */
std::string read_with(const Settings &variables, bool ignore_errors = false)
{
    Options options;

    for (auto &[name, value] : variables)
        setenv(name.c_str(), value.c_str(), true);
    testing::internal::CaptureStderr();
    ucs_status_t status = ucs_config_parser_fill_opts(&options, &ENTRY, "MPI_T_", ignore_errors);
    std::string result = testing::internal::GetCapturedStderr();
    for (auto &variable : variables)
        unsetenv(variable.first.c_str());
    if (status == UCS_OK) {
        result = printed(options);
        ucs_config_parser_release_opts(&options, TABLE);
    }
    return result;
}

/* Through a copy, so that cloning and releasing are tried too. */
std::string reprinted(const ucs_config_parser_t &kind, const std::string &text, size_t room = 512)
{
    uint64_t value[8] = {}, copy[8] = {};
    std::vector<char> result(room);

    if (!kind.read(text.c_str(), value, kind.arg))
        return "refused";
    EXPECT_OK(kind.clone(value, copy, kind.arg));
    kind.release(value, kind.arg);
    bool fits = kind.write(result.data(), room, copy, kind.arg);
    kind.release(copy, kind.arg);
    return fits ? result.data() : "too long";
}

void expect_texts(const ucs_config_parser_t &kind, const Settings &cases)
{
    for (auto &[given, expected] : cases)
        EXPECT_EQ(reprinted(kind, given), expected) << given;
}

TEST(CompatConfig, Numbers)
{
    expect_texts(UINT, {{"7", "7"},
                        {"010", "10"},
                        {"0x10", "16"},
                        {"INF", "inf"},
                        {"-1", "inf"},
                        {"-2", "refused"},
                        {"4294967296", "refused"},
                        {"4k", "refused"},
                        {"auto", "refused"},
                        {"", "refused"}});
    expect_texts(plain(ucs_config_sscanf_ulong, ucs_config_sprintf_ulong, ucs_config_clone_ulong),
                 {{"5000000000", "5000000000"}, {"99999999999999999999", "refused"}});
    expect_texts(
        plain(ucs_config_sscanf_ulunits, ucs_config_sprintf_ulunits, ucs_config_clone_ulong),
        {{"auto", "auto"}, {"inf", "inf"}, {"1024", "1024"}});
    expect_texts(SIZE, {{"0", "0"},
                        {"1000", "1000"},
                        {"12288", "12K"},
                        {"2mb", "2M"},
                        {"2048T", "2048T"},
                        {"auto", "auto"},
                        {"inf", "inf"},
                        {"2 apples", "refused"}});
}

TEST(CompatConfig, SizesReadBackAsTheyArePrinted)
{
    std::mt19937_64 random(testing::UnitTest::GetInstance()->random_seed());
    char text[48];

    for (int round = 0; round < 1000; round++) {
        size_t size = random() % 5000 << random() % 40, read = 0;
        ASSERT_OK(ucs_str_to_memunits(ucs_memunits_to_str(size, text, sizeof(text)), &read));
        ASSERT_EQ(read, size) << text;
    }
    EXPECT_STREQ(ucs_memunits_range_str(4096, SIZE_MAX, text, sizeof(text)), "4K..inf");
    EXPECT_STREQ(ucs_memunits_range_str(8, 8, text, sizeof(text)), "8");
}

TEST(CompatConfig, Words)
{
    expect_texts(plain(ucs_config_sscanf_bool, ucs_config_sprintf_bool, ucs_config_clone_int),
                 {{"YES", "y"}, {"0", "n"}, {"try", "refused"}});
    expect_texts(
        plain(ucs_config_sscanf_ternary, ucs_config_sprintf_ternary_auto, ucs_config_clone_int),
        {{"on", "y"}, {"no", "n"}, {"Try", "try"}, {"auto", "refused"}});
    expect_texts(
        plain(ucs_config_sscanf_on_off_auto, ucs_config_sprintf_on_off_auto, ucs_config_clone_int),
        {{"y", "on"}, {"off", "off"}, {"auto", "auto"}, {"2", "refused"}});
    expect_texts(LEVEL, {{"debug", "DEBUG"}, {"loud", "refused"}});
}

TEST(CompatConfig, Lists)
{
    auto array = plain(ucs_config_sscanf_array, ucs_config_sprintf_array, ucs_config_clone_array,
                       &ucs_config_array_string, ucs_config_help_array, ucs_config_release_array);
    std::string longest = "x";

    for (int i = 1; i < UCS_CONFIG_ARRAY_MAX; i++)
        longest += ",x";
    expect_texts(array,
                 {{"", ""}, {"a, b,", "a,b"}, {longest, longest}, {longest + ",x", "refused"}});
    expect_texts(ALLOW_LIST,
                 {{"all", "all"}, {"a,b", "a,b"}, {"^a,b", "^a,b"}, {"all,a", "refused"}});
    expect_texts(
        plain(ucs_config_sscanf_bitmap, ucs_config_sprintf_bitmap, ucs_config_clone_uint, COLOURS),
        {{"", ""}, {"blue,RED", "red,blue"}, {"red,pink", "refused"}});
    for (size_t room = 1; room <= 7; room++)
        EXPECT_EQ(reprinted(ALLOW_LIST, "^ab,cd", room), room < 7 ? "too long" : "^ab,cd");
}

TEST(CompatConfig, Defaults)
{
    EXPECT_EQ(read_with({}), "T_TL_POLLS=10\nT_TL_LOG_LEVEL=WARN\nT_TL_TUNE=fast\n"
                             "T_TL_BUFFER=64K\nT_TL_LANES=all\n");
}

TEST(CompatConfig, TheMoreParticularVariableWins)
{
    Settings given;

    for (const char *name : {"T_TUNE", "T_TL_TUNE", "MPI_T_TUNE", "MPI_T_TL_TUNE"}) {
        given[name] = name;
        EXPECT_TRUE(contains(read_with(given), std::string("TUNE=") + name + "\n"));
    }
    EXPECT_TRUE(contains(read_with({{"T_POLLS", "1"}}), "POLLS=10\n"));
    EXPECT_TRUE(contains(read_with({{"T_TL_OLD_POLLS", " \"3\"\r"}}), "POLLS=3\n"));
}

TEST(CompatConfig, ABadVariableIsNamedWithWhatIsAllowed)
{
    EXPECT_TRUE(contains(read_with({{"T_LOG_LEVEL", "loud"}}),
                         "T_LOG_LEVEL=loud is not valid; allowed: [FATAL|ERROR|"));
    EXPECT_TRUE(contains(read_with({{"T_TL_LANES", "all,a"}}), "comma-separated list"));
    EXPECT_TRUE(contains(read_with({{"T_TL_POLLS", "x"}, {"T_TL_BUFFER", "1m"}}, true),
                         "POLLS=10\nT_TL_LOG_LEVEL=WARN\nT_TL_TUNE=fast\nT_TL_BUFFER=1M\n"));
}

TEST(CompatConfig, ChangesAndCopies)
{
    Options options, copy;

    ASSERT_OK(ucs_config_parser_fill_opts(&options, &ENTRY, "T_", false));
    strcpy(options.base.log.name, "MINE");
    EXPECT_OK(ucs_config_parser_set_value(&options, TABLE, nullptr, "LOG_LEVEL", "info"));
    EXPECT_OK(ucs_config_parser_set_value(&options, TABLE, "TL_", "TL_LANES", "^a"));
    EXPECT_STATUS(ucs_config_parser_set_value(&options, TABLE, nullptr, "LANES", "all,b"),
                  UCS_ERR_INVALID_PARAM);
    EXPECT_STATUS(ucs_config_parser_set_value(&options, TABLE, nullptr, "NONE", "1"),
                  UCS_ERR_NO_ELEM);
    ASSERT_OK(ucs_config_clone_table(&options, &copy, TABLE));
    ucs_config_parser_release_opts(&options, TABLE);

    EXPECT_STREQ(copy.base.log.name, "MINE");
    EXPECT_EQ(printed(copy, UCS_CONFIG_PRINT_COMMENT_DEFAULT, "_L"),
              "T_TL_LOG_LEVEL=INFO\nT_TL_LANES=^a\n");
    EXPECT_EQ(printed(copy, UCS_CONFIG_PRINT_COMMENT_DEFAULT | UCS_CONFIG_PRINT_DOC, "POLLS"),
              "#\n# One line\n# And another\n#\n# syntax:    help\n#\n# T_TL_POLLS=10\n\n");
    EXPECT_TRUE(contains(printed(copy, UCS_CONFIG_PRINT_DOC), "# inherits:  T_LOG_LEVEL\n"));
    ucs_config_release_table(&copy, TABLE);
}

} // namespace
