# Runs the GoogleTest programs that the top Makefile builds. Each test is one result, through TAP.
# PROGRAM.I-of-N.shard is no file: it names a share of a program's tests, so that make -j spreads
# them over the cores. The suites in contrib/suites run these rules with TESTS of their own.
TESTS = \
    laneway_gtest.1-of-2.shard laneway_gtest.2-of-2.shard \
    laneway_faults.1-of-2.shard laneway_faults.2-of-2.shard \
    laneway_gpu_test.1-of-2.shard laneway_gpu_test.2-of-2.shard

TEST_EXTENSIONS = .shard
SHARD_LOG_COMPILER = $(srcdir)/run-shard
SHARD_LOG_DRIVER = $(SHELL) $(top_srcdir)/config/aux/tap-driver.sh
AM_SHARD_LOG_DRIVER_FLAGS = --comments

$(TESTS):
