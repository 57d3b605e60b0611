// Command bench measures dlock against its Go peers on real servers. The method
// is in docs/performance.md.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9/logging"
	"github.com/shirou/gopsutil/v4/cpu"
	"golang.org/x/sync/errgroup"

	"github.com/dlock/dlock/integration/testbed"
)

var (
	pickBackend   = pick("backend", names(backends, func(b backend) string { return string(b.kind) }))
	pickWorkload  = pick("workload", names(workloads, func(w workload) string { return w.name }))
	pickContender = pick("contender", names(contenders, func(c contender) string { return c.name }))

	rounds   = flag.Int("rounds", 3, "rounds of each rate workload; 0 runs nothing, and reports what -json has")
	duration = flag.Duration("duration", 0, "time measured in one round (default: by backend and workload)")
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
	for _, b := range backends {
		if *rounds == 0 || !pickBackend(string(b.kind)) {
			continue
		}
		fresh, err := b.measure(context.Background())
		all = all.merge(fresh)
		failures = errors.Join(failures, err, fresh.faults(), all.save(*jsonFile))
	}
	if len(all) == 0 {
		return errors.Join(failures, errors.New("no results: these flags leave nothing to run"))
	}
	fmt.Print(all.tables())
	if *docsFile == "" || failures != nil {
		return failures
	}
	return all.publish(*docsFile)
}

// A backend is one set of servers, which all its contenders share.
type backend struct {
	kind   testbed.Kind
	title  string
	window time.Duration // of one round: slower servers need longer for a crowd to go round
	warmUp time.Duration // of the server, for each contender: a JVM compiles as it goes
	args   []string
}

// zkMaxBuffer makes room for the end of a session that has 100,000 nodes.
const zkMaxBuffer = "16777216"

var backends = []backend{
	{testbed.Redis, "Redis", 450 * time.Millisecond, 0, nil},
	{testbed.RedLock, "RedLock", 750 * time.Millisecond, 0, nil},
	{testbed.Etcd, "etcd", 1200 * time.Millisecond, 0, nil},
	{testbed.ZooKeeper, "ZooKeeper", 1200 * time.Millisecond, 2 * time.Second, []string{"-Djute.maxbuffer=" + zkMaxBuffer}},
}

func (b backend) entrants(w workload) []contender {
	return slices.DeleteFunc(slices.Clone(contenders), func(c contender) bool {
		return !pickContender(c.name) || !c.enters(b.kind, w.name)
	})
}

func (b backend) measure(ctx context.Context) (all results, failures error) {
	if err := testbed.Prepare(ctx, os.Stderr); err != nil {
		return nil, err
	}
	servers, err := testbed.Start(ctx, testbed.Spec{Kind: b.kind, Args: b.args, HostNetwork: true})
	if err != nil {
		return nil, err
	}
	defer servers.Close()
	if b.warmUp > 0 {
		for _, c := range b.entrants(spread) {
			_, err := spread.try(ctx, servers, c, b.warmUp)
			failures = errors.Join(failures, err)
		}
	}
	for _, w := range workloads {
		if pickWorkload(w.name) {
			fresh, err := b.compare(ctx, servers, w)
			all, failures = append(all, fresh...), errors.Join(failures, err)
		}
	}
	return all, failures
}

// compare runs the contenders in turn, and starts each round with the next one,
// so that a drift in the machine's speed falls on all alike.
func (b backend) compare(ctx context.Context, servers *testbed.Setup, w workload) (results, error) {
	window, n := b.window, *rounds
	if w.window > 0 {
		window, n = w.window, 1
	}
	if *duration > 0 {
		window = *duration
	}
	entrants := b.entrants(w)
	all, started := make(results, len(entrants)), time.Now().UTC()
	for i, c := range entrants {
		all[i] = result{
			Backend: b.title, Workload: w.name, Contender: c.name, Started: started,
			Server: servers.Version, Machine: machine(), Window: window.String(),
		}
	}
	var g errgroup.Group
	if !w.together {
		g.SetLimit(1)
	}
	for round := range n {
		for turn := range entrants {
			i := (round + turn) % len(entrants)
			g.Go(func() error {
				s, err := w.try(ctx, servers, entrants[i], window)
				if err != nil {
					log.Printf("%s failed: %v", all[i].name(), err)
					return fmt.Errorf("%s: %w", all[i].name(), err)
				}
				log.Printf("%s: %s", all[i].name(), s)
				all[i].Rounds = append(all[i].Rounds, s)
				return nil
			})
		}
	}
	err := g.Wait()
	return slices.DeleteFunc(all, func(r result) bool { return len(r.Rounds) == 0 }), err
}

func machine() string {
	model := runtime.GOARCH
	if info, err := cpu.Info(); err == nil && len(info) > 0 {
		model = info[0].ModelName
	}
	return fmt.Sprintf("%s, %d cores, %s, %s", model, runtime.GOMAXPROCS(0), runtime.GOOS, runtime.Version())
}
