<?php
// usage: php locked-job.php LOCK STEPS
// A job that writes its own lock and heartbeat, in a form that the reaper reads.
[, $lock, $steps] = $argv;

$stat = explode(' ', strrchr(file_get_contents('/proc/self/stat'), ')'));
$mine = json_encode([
    'pid' => getmypid(),
    'host' => gethostname(),
    'boot_id' => trim(file_get_contents('/proc/sys/kernel/random/boot_id')),
    'start_ticks' => (int) $stat[20],
    'ttl' => 300,
]);

// Write first and link second, so that the lock appears whole or not at all, also on NFS.
$draft = "$lock." . gethostname() . '.' . getmypid();
file_put_contents($draft, $mine) or exit(1);
@link($draft, $lock);
unlink($draft);

$isMine = fn () => @file_get_contents($lock) === $mine;
$isMine() or exit(0);                                                // busy
register_shutdown_function(fn () => $isMine() && unlink($lock));     // never a successor's

for ($step = 1; $step <= $steps; $step++) {
    if (!$isMine()) {
        fwrite(STDERR, "lost $lock\n");
        exit(1);
    }
    touch($lock);                          // the heartbeat: each step must take well under the ttl
    echo "step $step\n"; usleep(100000);   // your work
}
