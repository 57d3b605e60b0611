// Command bench measures dlock against its Go peers on real servers. The method
// is in docs/performance.md. It exits with 1 if dlock has a fault or misses a target.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"runtime/pprof"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9/logging"
)

var (
	pickBackend   = pick("backend", names(backends, func(b backend) string { return b.name }))
	pickWorkload  = pick("workload", names(workloads, func(w workload) string { return w.name }))
	pickContender = pick("contender", names(contenders, func(c contender) string { return c.name }))

	rounds   = flag.Int("rounds", 3, "rounds of each comparison; 0 runs nothing, and reports what -json has")
	duration = flag.Duration("duration", 0, "time measured in one round (default 2s, or the workload's own)")
	profile  = flag.String("cpuprofile", "", "write a CPU profile of this process to `file`")
	jsonFile = flag.String("json", "", "merge the results into `file`")
	docsFile = flag.String("docs", "", "write the tables into `file`, between its markers, and the chart beside it")
)

func names[T any](items []T, name func(T) string) (all []string) {
	for _, item := range items {
		if !slices.Contains(all, name(item)) {
			all = append(all, name(item))
		}
	}
	return all
}

// pick defines a flag that chooses among known names.
func pick(what string, known []string) func(string) bool {
	var chosen []string
	flag.Func(what, "run only these, with commas between: "+strings.Join(known, ", "), func(list string) error {
		for name := range strings.SplitSeq(strings.ToLower(list), ",") {
			if name = strings.TrimSpace(name); !slices.Contains(known, name) {
				return fmt.Errorf("no %s is named %q", what, name)
			}
			chosen = append(chosen, name)
		}
		return nil
	})
	return func(name string) bool { return chosen == nil || slices.Contains(chosen, name) }
}

func main() {
	flag.Parse()
	log.SetFlags(log.Ltime)
	logging.Disable()
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	if flag.NArg() > 0 || *rounds < 0 || *duration < 0 {
		return errors.New("bench takes only flags, and no negative numbers: see -h")
	}
	all, err := readResults(*jsonFile)
	if err != nil {
		return err
	}
	if *profile != "" {
		f, err := os.Create(*profile)
		if err != nil {
			return err
		}
		defer f.Close()
		if err := pprof.StartCPUProfile(f); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}

	var failures error
	var judged results // a miss in a row that was not run is no news
	for _, b := range backends {
		if *rounds == 0 || !pickBackend(b.name) {
			continue
		}
		fresh, err := b.measure(context.Background())
		all, judged = all.merge(fresh), append(judged, fresh...)
		failures = errors.Join(failures, err, fresh.faults(), all.save(*jsonFile))
	}
	if *rounds == 0 {
		judged = all
	}
	if len(judged) == 0 {
		return errors.Join(failures, errors.New("no results: these flags leave nothing to run"))
	}
	report, missed := all.judge(judged)
	fmt.Print(judged.details(), report)
	if *docsFile != "" && failures == nil {
		failures = all.publish(*docsFile)
	}
	return errors.Join(failures, missed)
}
