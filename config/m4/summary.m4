# LANEWAY_SUMMARY(PART, TEXT): adds a line to the summary that ends configure.
AC_DEFUN([LANEWAY_SUMMARY], [
laneway_summary="$laneway_summary
`printf '  %-14s %s' "$1:" "$2"`"
])
