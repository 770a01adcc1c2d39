<?php
// reaper run --lock /mnt/locks/import.lock -- php symfony-command.php app:import
// The command needs no lock code. It only reports its counts.
require 'Symfony/Component/Console/autoload.php';   // Debian's; with Composer, vendor/autoload.php

use Symfony\Component\Console\Application;
use Symfony\Component\Console\Command\Command;

$application = new Application();
$application->register('app:import')->setCode(function (): int {
    [$processed, $errors] = [120, 2];   // your work
    if ($counts = getenv('REAPER_COUNTS')) {
        file_put_contents($counts, json_encode(['processed' => $processed, 'errors' => $errors]));
    }
    return Command::SUCCESS;
});
$application->run();
