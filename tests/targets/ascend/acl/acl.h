// Stands in for the part of CANN's runtime that a launch stub uses.
#pragma once

#include <utility>

enum aclrtLastErrLevel { ACL_RT_THREAD_LEVEL };

inline thread_local int last_error = 0;

inline int aclrtGetLastError(aclrtLastErrLevel) { return std::exchange(last_error, 0); }

extern "C" const char* aclGetRecentErrMsg() { return "told to refuse"; }
