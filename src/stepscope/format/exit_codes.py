"""The exit codes that are stepscope's own. Any other is the script's."""

BAD_INPUT = 2
# Away from the small numbers that scripts use, and from 64 to 78, which sysexits.h has.
STOPPED = 80
GATE_FAILED = 81
GATE_UNDECIDED = 82
