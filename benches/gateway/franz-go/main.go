// The benchmark's producer on franz-go. native.rs describes what it is told and what it answers.
package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"math/rand"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var (
	brokers  = flag.String("brokers", "", "the bootstrap list")
	topic    = flag.String("topic", "", "the topic")
	file     = flag.String("file", "", "JSON events with the key `k`, one on each line")
	callers  = flag.Int("callers", 1, "how many callers write at once")
	events   = flag.Int("events", 1, "how many events a caller writes before it waits for them")
	lingerUs = flag.Int("linger-us", 0, "the linger in microseconds")
)

func main() {
	flag.Parse()
	// The client should not lose for want of memory, which the comparison does not limit.
	debug.SetGCPercent(400)
	client, err := kgo.NewClient(
		kgo.SeedBrokers(strings.Split(*brokers, ",")...),
		kgo.RequiredAcks(kgo.AllISRAcks()),
		kgo.ProducerBatchCompression(kgo.NoCompression()),
		kgo.ProducerLinger(time.Duration(*lingerUs)*time.Microsecond),
		kgo.MaxBufferedRecords(*callers**events),
	)
	check(err)
	records := readRecords()
	out := bufio.NewWriter(os.Stdout)
	for {
		var turnUs int64
		if _, err := fmt.Scan(&turnUs); err != nil {
			return
		}
		started := time.Now()
		end := started.Add(time.Duration(turnUs) * time.Microsecond)
		latencies := make([][]int64, *callers)
		var running sync.WaitGroup
		for caller := range latencies {
			running.Go(func() { latencies[caller] = call(client, records, end) })
		}
		running.Wait()
		elapsed := time.Since(started).Microseconds()
		check(json.NewEncoder(out).Encode([]any{elapsed, slices.Concat(latencies...)}))
		check(out.Flush())
	}
}

func readRecords() []kgo.Record {
	content, err := os.ReadFile(*file)
	check(err)
	var records []kgo.Record
	for line := range bytes.SplitSeq(content, []byte("\n")) {
		var event struct{ K string }
		check(json.Unmarshal(line, &event))
		records = append(records, kgo.Record{Topic: *topic, Key: []byte(event.K), Value: line})
	}
	return records
}

// call writes groups of events until the end, and returns how many microseconds each took.
func call(client *kgo.Client, records []kgo.Record, end time.Time) []int64 {
	var latencies []int64
	var open sync.WaitGroup
	acknowledged := func(_ *kgo.Record, err error) {
		check(err)
		open.Done()
	}
	group := make([]kgo.Record, *events)
	for sent := time.Now(); sent.Before(end); sent = time.Now() {
		copy(group, records[rand.Intn(len(records)-len(group)):])
		open.Add(len(group))
		// ProduceSync would cut the linger short.
		for index := range group {
			client.Produce(context.Background(), &group[index], acknowledged)
		}
		open.Wait()
		latencies = append(latencies, time.Since(sent).Microseconds())
	}
	return latencies
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
