// Sends four kinds of record with the generated client. Arguments: the gateway's URL and a topic.
package main

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	"example/keyway"
)

// send sends again only what is not written, in order and with the same ids.
func send(ctx context.Context, client *keyway.APIClient, topic string, pending []keyway.EventRecord) error {
	for attempt := 0; attempt < 30; attempt++ {
		_, response, err := client.EventsAPI.SendRecords(ctx, topic).Records(keyway.Records{Records: pending}).Execute()
		if err == nil {
			return nil
		}
		seconds := 1
		var answer *keyway.GenericOpenAPIError
		if errors.As(err, &answer) {
			if problem, ok := answer.Model().(keyway.Problem); ok {
				if !problem.Retryable {
					return errors.New(problem.Detail)
				}
				pending = unwritten(pending, problem.Results)
				fmt.Printf("%s: %d left\n", problem.Code, len(pending))
				seconds, _ = strconv.Atoi(response.Header.Get("Retry-After"))
			}
		}
		time.Sleep(time.Duration(seconds) * time.Second)
	}
	return fmt.Errorf("%d records are still not written", len(pending))
}

func unwritten(records []keyway.EventRecord, results []keyway.EventResult) (left []keyway.EventRecord) {
	for index, record := range records {
		if results == nil || (results[index].Status != "written" && results[index].Status != "skipped") {
			left = append(left, record)
		}
	}
	return left
}

func main() {
	configuration := keyway.NewConfiguration()
	configuration.Servers = keyway.ServerConfigurations{{URL: os.Args[1]}}
	records := []keyway.EventRecord{
		{Value: map[string]any{"state": "paid"}},
		{ValueText: keyway.PtrString("shipped")},
		{ValueBase64: keyway.PtrString(base64.StdEncoding.EncodeToString([]byte{0, 0xff}))},
		{Tombstone: keyway.PtrBool(true)},
	}
	for index := range records {
		records[index].SetKey("order-1")
		records[index].SetId(rand.Text())
	}
	ctx := context.WithValue(context.Background(), keyway.ContextAccessToken, os.Getenv("KEYWAY_TOKEN"))
	if err := send(ctx, keyway.NewAPIClient(configuration), os.Args[2], records); err != nil {
		log.Fatal(err)
	}
}
