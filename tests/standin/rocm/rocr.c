/* A stand-in for the file libhsa-runtime64. What that library does is in hip.c. */

/* runtime.cpp, rocrbuildid. The id has quotes around it. */
static const char rocrbuildid[] __attribute__((used)) = "ROCR BUILD ID: \"" ROCR_BUILD_ID "\"";
