// Gocron runs the same schedule on three hosts, and each tick on only one of them.
// Set DLOCK_URL to run it on a real server.
//
// gocron's own Locker is held only while a job runs, so a host whose clock is later
// than the job is long runs the tick again. once.Per remembers the tick.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/go-co-op/gocron/v2"
	"golang.org/x/sync/errgroup"

	"github.com/dlock/dlock"
	_ "github.com/dlock/dlock/backend/all"
	"github.com/dlock/dlock/once"
)

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	var hosts errgroup.Group
	for _, name := range []string{"a", "b", "c"} {
		hosts.Go(func() error {
			return host(ctx, cmp.Or(os.Getenv("DLOCK_URL"), "mem://gocron"), func(_ context.Context, tick time.Time) error {
				fmt.Println("host", name, "sends the report of", tick.Format(time.TimeOnly))
				return nil
			})
		})
	}
	if err := hosts.Wait(); err != nil {
		log.Print(err)
	}
}

// host stands for a process. It runs a scheduler until ctx ends.
func host(ctx context.Context, url string, report func(context.Context, time.Time) error) error {
	client, err := dlock.Open(ctx, url)
	if err != nil {
		return err
	}
	defer client.Close()
	scheduler, err := gocron.NewScheduler()
	if err != nil {
		return err
	}
	// A cron line fires at the same times on every host. A DurationJob would count
	// from each host's own start.
	const everySecond, period = "* * * * * *", time.Second
	_, err = scheduler.NewJob(gocron.CronJob(everySecond, true), gocron.NewTask(func(ctx context.Context) {
		tick := time.Now().Round(period) // a timer can fire a little early or late
		_, err := once.Per(ctx, client, "report", tick, func(ctx context.Context, _ once.Attempt) error { return report(ctx, tick) })
		if err != nil && ctx.Err() == nil {
			log.Print(err)
		}
	}))
	if err == nil {
		scheduler.Start()
		<-ctx.Done()
	}
	return errors.Join(err, scheduler.Shutdown())
}
