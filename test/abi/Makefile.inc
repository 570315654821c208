# The rest of this folder is run by contrib/suites/abi.
if HAVE_GTEST
laneway_gtest_SOURCES += test/abi/compat_test.cc test/abi/config_test.cc test/abi/objects_test.cc
laneway_gtest_LDADD += libuct.la libucm.la
endif
