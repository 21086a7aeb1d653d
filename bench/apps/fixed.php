<?php
header('Content-Type: text/plain');
header('Content-Length: 100');
echo str_repeat('x', 100);
