# The steps of check.py, in Perl.
use strict;
$| = 1;

sub work {
    my ($state, %counts) = @_;
    $counts{($state = $state * 48271 % 2147483647) % 997}++ for 1 .. 30000;
    $state = ($state * 31 + $counts{$_}) % 2147483647 for sort keys %counts;
    return $state;
}

sub touch { open my $file, '>', shift or die }

my $state = 1;
for my $step (0 .. 11) {
    my $result = work($state);
    if ($step == 3) { touch 'ready'; work($state) == $result or die until -e 'go' }
    if ($step == 8) { touch 'overran'; select undef, undef, undef, 0.003 until -e 'end' }
    print "$step ", $state = $result, "\n";
}
