// Stands in for bisheng's register intrinsics, in the forms that vector functions call them.
#pragma once
