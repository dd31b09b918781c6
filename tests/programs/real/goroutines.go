// The steps of check.py, with goroutines, preemption by signal and the garbage collector at work.
package main

import (
	"fmt"
	"hash/crc32"
	"os"
	"strings"
	"time"
)

func work(state uint32) (sum uint32) {
	results := make(chan uint32)
	for i := uint32(0); i < 200; i++ {
		go func(seed uint32) { results <- crc32.ChecksumIEEE([]byte(strings.Repeat(fmt.Sprint(seed), 5000))) }(state + i)
	}
	for i := 0; i < 200; i++ {
		sum += <-results
	}
	return
}

func gate(made, awaited string, meanwhile func()) {
	os.WriteFile(made, nil, 0o644)
	for _, err := os.Stat(awaited); err != nil; _, err = os.Stat(awaited) {
		meanwhile()
	}
}

func main() {
	state := uint32(1)
	for step := 0; step < 12; step++ {
		result := work(state)
		if step == 3 {
			gate("ready", "go", func() {
				if work(state) != result {
					panic("another result")
				}
			})
		}
		if step == 8 {
			gate("overran", "end", func() { time.Sleep(3 * time.Millisecond) })
		}
		state = result
		fmt.Println(step, state)
	}
}
